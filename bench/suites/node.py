"""The runtime within a node: small operations, bulk copies, calls, collectives and start-up.

`farspan bench` against `bench/peers/bench.c`, on two locales with a CPU each. A figure is the median of
nine samples, and every result is checked. `put8`, `get8` and `fadd8` move 8 bytes and wait for completion;
`rtt` is a remote call and its reply. The limit is the same loop with plain loads, stores and atomics.
"""

from harness import Bench, isolated, limit_in

LIBRARIES = "ompi.|mpich.|oshmem."


def run(bench: Bench) -> None:
    """Two locales, one on each of two cores."""
    if bench.wants("operations"):
        small = ["put8", "get8", "fadd8"]
        collectives = ["barrier", "allreduce"]
        bulk = ["put1m", "get1m"]
        peers = bench.peers(LIBRARIES, "shm", small + collectives)
        ours = bench.ours(small + collectives + bulk, "-n", "2")
        bare = bench.peers("raw", "shm", small + collectives + bulk)
        for metric in small:
            bench.against_best(
                metric, ours[metric], peers, metric, 4, limit_in(bare, metric, "bare")
            )
        for metric in bulk:
            bench.against_best(f"{metric} against memcpy", ours[metric], bare, metric, 0.95)
        mpis = [figure for figure in peers if "mpi" in figure.peer]
        for metric in collectives:
            bench.against_best(
                metric, ours[metric], mpis, metric, 1, limit_in(bare, metric, "bare")
            )

    if bench.wants("calls"):
        ours = bench.ours(["rtt"], "-n", "2")
        bench.against_best("rtt", ours["rtt"], bench.peers("lamellar", "shm", ["rtt"]), "rtt", 20)
        many = bench.ours(["fanin", "fanin_fast"], "-n", "8")
        bench.row(
            "7 locales call one, fast form",
            many["fanin_fast"],
            "ordinary form",
            many["fanin"],
            "Mop/s",
            1,
        )

    if bench.wants("start"):
        hello = bench.milliseconds(isolated([bench.farspan, "hello", "-n", "2"]))
        bench.against_best("hello -n 2", hello, bench.peers("mpich.", "shm", ["hello"]), "hello", 2)
        crowd = bench.milliseconds([bench.farspan, "hello", "-n", "16"])
        bench.row("hello -n 16", crowd, "one second", 1000, "ms", 1)

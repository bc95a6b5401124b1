"""The runtime within a node: small operations, bulk copies, calls, collectives and start-up."""

from harness import Bench, isolated

LIBRARIES = "ompi.|mpich.|oshmem."


def run(bench: Bench) -> None:
    """Two locales, one on each of two cores."""
    if bench.wants("operations"):
        small = ["put8", "get8", "fadd8"]
        collectives = ["barrier", "allreduce"]
        bulk = ["put1m", "get1m"]
        peers = bench.peers(LIBRARIES, "shm", small + collectives)
        ours = bench.ours(small + collectives + bulk, "-n", "2")
        memcpy = bench.peers("raw", "shm", bulk)
        for metric in small:
            bench.against_best(metric, ours[metric], peers, metric, 4)
        for metric in bulk:
            bench.against_best(f"{metric} against memcpy", ours[metric], memcpy, metric, 0.95)
        mpis = [figure for figure in peers if "mpi" in figure.peer]
        for metric in collectives:
            bench.against_best(metric, ours[metric], mpis, metric, 1)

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

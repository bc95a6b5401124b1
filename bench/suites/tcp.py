"""The runtime over loopback TCP, against bare libfabric and the MPIs.

The work of `node`. Bare libfabric is a C program that polls the same provider with the same wait object.
`busy_` rows are one operation on a locale that is computing; no peer in its default configuration completes
one until the computation ends, 90 ms later. `put_rate` is unordered puts of 8 bytes, fenced every 1,024.
The limit is one socket, polled by a C program.
"""

from harness import FABRIC, PEERS_DIR, Bench, limit_in

BUSY_LIMIT_US = 200


def against_bare(bench: Bench, release: str, env: dict[str, str]) -> None:
    """Compares with the same release of libfabric, polled by a C program with the same wait object."""
    targets = {
        "put8": 1 / 1.15,
        "get8": 1 / 1.15,
        "fadd8": 1 / 1.15,
        "rtt": 1 / 1.25,
        "put1m": 0.9,
        "get1m": 0.9,
    }
    ours = bench.ours(list(targets), "-n", "2", env=env)
    bare = bench.peers(f"ofi{release}", "tcp-fd", list(targets))
    socket = bench.peers("raw", "tcp", ["rtt", "stream1m"])
    for metric, target in targets.items():
        limit = limit_in(socket, "stream1m" if metric.endswith("1m") else "rtt", "socket")
        # A provider with no atomics needs a message and a reply for one.
        theirs = metric if any(figure.metric == metric for figure in bare) else "rtt"
        bench.against_best(
            f"{metric}, libfabric {release}", ours[metric], bare, theirs, target, limit
        )


def run(bench: Bench) -> None:
    """Two locales, one on each of two cores."""
    if bench.wants("bare 1.17"):
        against_bare(bench, "1.17", FABRIC)
    newer = PEERS_DIR / "conda-ofi/lib"
    if bench.wants("bare 2.6") and newer.is_dir():
        against_bare(bench, "2.6", {**FABRIC, "LD_LIBRARY_PATH": str(newer)})

    if bench.wants("busy"):
        for metric, figure in bench.ours(
            ["busy_put", "busy_get", "busy_fadd", "busy_call"], "-n", "2", env=FABRIC
        ).items():
            bench.row(metric, figure, "the limit", BUSY_LIMIT_US, "us", 1)

    if bench.wants("libraries"):
        targets = {"put_rate": 4, "barrier": 1, "allreduce": 1}
        ours = bench.ours(list(targets), "-n", "2", env=FABRIC)
        peers = bench.peers("ompi.|mpich5", "tcp|tcp-ucx|tcp-ofi", list(targets))
        socket = bench.peers("raw", "tcp", ["barrier", "allreduce"])
        for metric, target in targets.items():
            limit = limit_in(socket, metric, "socket")
            bench.against_best(metric, ours[metric], peers, metric, target, limit)

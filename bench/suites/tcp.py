"""The runtime over loopback TCP, against bare libfabric and the MPIs."""

from harness import PEERS_DIR, Bench

FABRIC = {"FARSPAN_TRANSPORT": "fabric", "FARSPAN_PROVIDER": "tcp"}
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
    for metric, target in targets.items():
        # A provider with no atomics needs a message and a reply for one.
        theirs = metric if any(figure.metric == metric for figure in bare) else "rtt"
        bench.against_best(f"{metric}, libfabric {release}", ours[metric], bare, theirs, target)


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
        for metric, target in targets.items():
            bench.against_best(metric, ours[metric], peers, metric, target)

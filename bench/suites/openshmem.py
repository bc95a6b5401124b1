"""The peer kit's OpenSHMEM program, built with farspan-cc, against Open MPI's OpenSHMEM."""

from harness import HERE, Bench, Failed, isolated

SMALL = ["put8", "get8", "fadd8"]
WAITS = ["rtt", "barrier", "allreduce"]
RATES = ["put_rate", "histo", "gather"]
BULK = ["put1m", "get1m"]
METRICS = SMALL + WAITS + RATES + BULK


def measure(bench: Bench, transport: str, targets: dict[str, float]) -> None:
    """Runs both sides on `shm` or `tcp`. The program checks its results and its route."""
    program = bench.scratch / "openshmem"
    source = HERE / "peers/bench.c"
    bench.output(
        [bench.release / "farspan-cc", "-O2", '-DBACKEND="be_shmem.h"', source, "-o", program]
    )
    # The program binds its own thread, as it does under the peers' launchers.
    launch = [str(bench.farspan), "run", "-n", "2", "--bind", "none", str(program)]
    command = isolated([*launch, "farspan", transport, f"^({'|'.join(METRICS)})$"])
    fabric = {"FARSPAN_TRANSPORT": "fabric", "FARSPAN_PROVIDER": "tcp"}
    output = bench.output(command, fabric if transport == "tcp" else {})
    if "FAIL" in output:
        raise Failed(output)
    ours = {words[2]: float(words[3]) for words in map(str.split, output.splitlines())}
    peers = bench.peers("oshmem.", f"{transport}.*", METRICS)
    for metric in METRICS:
        name = f"{metric}, {transport}"
        bench.against_best(name, ours[metric], peers, metric, targets.get(metric))


def run(bench: Bench) -> None:
    """Two PEs, one on each of two cores."""
    bench.build("-p", "farspan-shmem")
    if bench.wants("shm"):
        measure(bench, "shm", dict.fromkeys(SMALL + RATES, 2))
    if bench.wants("tcp"):
        measure(bench, "tcp", dict.fromkeys(SMALL + WAITS, 1) | dict.fromkeys(RATES, 10))

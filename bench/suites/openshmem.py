"""The peer kit's OpenSHMEM program, built with farspan-cc, against Open MPI's OpenSHMEM.

One C source, unchanged, on two PEs with a CPU each, against Open MPI 4.1 and 5.0 on UCX. The metrics are
those of `node`, `tcp` and `arrays`; here `rtt` is a put and a wait, there and back.
"""

from harness import FABRIC, HERE, PEERS_DIR, Bench, Failed, isolated

SMALL = ["put8", "get8", "fadd8"]
WAITS = ["rtt", "barrier", "allreduce"]
RATES = ["put_rate", "histo", "gather"]
BULK = ["put1m", "get1m"]
METRICS = SMALL + WAITS + RATES + BULK


def measure(
    bench: Bench, name: str, transport: str, env: dict[str, str], targets: dict[str, float]
) -> None:
    """Runs both sides on `shm` or `tcp`. The program checks its results and its route."""
    if not bench.wants(name):
        return
    program = bench.scratch / "openshmem"
    source = HERE / "peers/bench.c"
    bench.output(
        [bench.release / "farspan-cc", "-O2", '-DBACKEND="be_shmem.h"', source, "-o", program]
    )
    # The program binds its own thread, as it does under the peers' launchers.
    launch = [str(bench.farspan), "run", "-n", "2", "--bind", "none", str(program)]
    command = isolated([*launch, "farspan", transport, f"^({'|'.join(METRICS)})$"])
    output = bench.output(command, env)
    if "FAIL" in output:
        raise Failed(output)
    ours = {words[2]: float(words[3]) for words in map(str.split, output.splitlines())}
    peers = bench.peers("oshmem.", f"{transport}.*", METRICS)
    for metric in METRICS:
        bench.against_best(f"{metric}, {name}", ours[metric], peers, metric, targets.get(metric))


def run(bench: Bench) -> None:
    """Two PEs, one on each of two cores."""
    bench.build("-p", "farspan-shmem")
    measure(bench, "one node", "shm", {}, dict.fromkeys(SMALL + RATES, 2))
    targets: dict[str, float] = {**dict.fromkeys(SMALL + WAITS, 1), **dict.fromkeys(RATES, 10)}
    measure(bench, "tcp, libfabric 1.17", "tcp", FABRIC, targets)
    newer = PEERS_DIR / "conda-ofi/lib"
    if newer.is_dir():
        env = {**FABRIC, "LD_LIBRARY_PATH": str(newer)}
        measure(bench, "tcp, libfabric 2.6", "tcp", env, targets)

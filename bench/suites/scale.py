"""Large jobs: simulated agents against the real coordinator, and 64 real hosts.

Each size stands beside a smaller one, multiplied up, so a ratio of 1 is linear growth. The simulated
agents have 50 ranks each, and a TCP connection and a handshake each. All are one process, which
shares the CPUs with the coordinator. A barrier gives every node what all ranks put in, so its bytes
grow as the square. [Scale](scale.md) draws the conclusions.
"""

import json
import shlex
import statistics

from harness import ROOT, Bench, Command, isolated
from slurm import allocation, medians, quoted

LINEAR = 1 / 1.3

# Runs in a pool: the time of each of its arguments, and then the coordinator's peak memory.
PROBE = """
import json, os, subprocess, sys, time
seconds = [time.time() - float(os.environ["BEGAN"])]
for command in sys.argv[1:]:
    start = time.perf_counter()
    subprocess.run(command, shell=True, check=True, stdout=subprocess.DEVNULL)
    seconds.append(time.perf_counter() - start)
peak = open(f"/proc/{os.getppid()}/status").read().split("VmHWM:")[1].split()[0]
print(json.dumps([*seconds, int(peak) * 1024e-6]))
"""


def run(bench: Bench) -> None:
    """Each part can be chosen with --only."""
    if bench.wants("simulated"):
        simulated(bench)
    if bench.wants("barrier"):
        farspan = quoted(bench.farspan)
        few, many = (probe(bench, nodes, [f"{farspan} run fence 8"], 1) for nodes in (500, 2000))
        name = "barrier of 8 bytes a rank, 2,000 nodes"
        bench.row(name, many[1], "16 x 500 nodes", 16 * few[1], "s", LINEAR)
        bench.row(f"{name}: memory", many[2], "4 x 500 nodes", 4 * few[2], "MB", LINEAR)
    if bench.wants("hosts"):
        hosts(bench)


def probe(bench: Bench, nodes: int, commands: list[str], runs: int) -> list[float]:
    """The medians of the seconds to start, of each command's, and of the coordinator's peak MB."""
    starter = ROOT / "tools/mpiexec.crowd"
    pool: Command = [bench.farspan, "pool", f"--hosts=n[1-{nodes}]:50", "--starter", starter]
    timed: Command = ["sh", "-c", 'BEGAN=$(date +%s.%N) exec "$@"', "-", *pool]
    command = isolated([*timed, "--", "/usr/bin/python3", "-S", "-c", PROBE, *commands])
    samples = [json.loads(bench.output(command)) for _ in range(runs)]
    return [statistics.median(column) for column in zip(*samples, strict=True)]


def simulated(bench: Bench) -> None:
    """Each size beside the one before, times how much larger it is."""
    farspan, lines = quoted(bench.farspan), bench.scratch / "lines"
    lines.write_text("true\n" * 200)
    commands = [f"{farspan} run echo", f"{farspan} run --each {quoted(lines)}"]
    names = [
        "start of the agents",
        "a step on all",
        "200 steps of one rank",
        "coordinator memory",
    ]
    figures = {
        nodes: probe(bench, nodes, commands, 3 if nodes < 10_000 else 1)
        for nodes in (500, 2000, 10_000)
    }
    for few, many in [(500, 2000), (2000, 10_000)]:
        times = many // few
        for name, unit, small, large in zip(
            names, ["s", "s", "s", "MB"], figures[few], figures[many], strict=True
        ):
            bench.row(
                f"{name}, {many:,} nodes",
                large,
                f"{times} x {few:,} nodes",
                times * small,
                unit,
                LINEAR,
            )


def hosts(bench: Bench) -> None:
    """Real agents and real ranks, four to a host."""
    farspan = quoted(bench.farspan)
    commands = [f"{farspan} run -N {nodes} -n {4 * nodes} true" for nodes in (16, 64)]
    over_ssh = shlex.quote("--hosts=node[1-64]")
    commands += ["srun -N 64 -n 256 true", f"{farspan} run {over_ssh} -n 256 true"]
    with allocation(bench, 64) as job:
        few, many, srun, ssh = medians(bench, job, commands, 3)
    bench.row("256 ranks on 64 hosts", many, "4 x 16 hosts", 4 * few, "ms", LINEAR)
    bench.row("256 ranks on 64 hosts, against srun", many, "srun", srun, "ms", 1)
    bench.row("256 ranks on 64 hosts, over ssh", ssh, "srun", srun, "ms")

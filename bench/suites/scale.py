"""Large jobs: simulated agents against the real coordinator, and 64 real hosts.

Each size stands beside a smaller one, multiplied up, so a ratio of 1 is linear growth. The simulated
agents have 50 ranks each, and a TCP connection and a handshake each. All are one process, which
shares the CPUs with the coordinator. A barrier gives every node what all ranks put in, and agents pass
it to each other. Here that one process does the copying of all nodes, so the barrier's rows are the
coordinator's cost, and the CPU time of the mean agent. The limit over ssh is a login to each host that
runs `true`. [Scale](scale.md) draws the conclusions.
"""

import json
import shlex
import statistics
from typing import NamedTuple

from harness import ROOT, Bench, Command, isolated
from slurm import allocation, medians, quoted

LINEAR = 1 / 1.3

# Runs in a pool, and prints what a `Probed` holds.
PROBE = """
import glob, json, os, subprocess, sys, time
def total(pids, file, word):
    paths = [path for pid in pids for path in glob.glob(f"/proc/{pid}/task/*/{file}")]
    return sum(int(open(path).read().split()[word]) for path in paths)
pool = os.getppid()
children = [pid for path in glob.glob(f"/proc/{pool}/task/*/children") for pid in open(path).read().split()]
crowd = [pid for pid in children if int(pid) != os.getpid()]
def used():
    return total([pool], "schedstat", 0) * 1e-6, total([pool], "io", 3) * 1e-6, total(crowd, "schedstat", 0) * 1e-6
seconds, before = [time.time() - float(os.environ["BEGAN"])], used()
for command in sys.argv[1:]:
    start = time.perf_counter()
    subprocess.run(command, shell=True, check=True, stdout=subprocess.DEVNULL)
    seconds.append(time.perf_counter() - start)
peak = open(f"/proc/{pool}/status").read().split("VmHWM:")[1].split()[0]
print(json.dumps([int(peak) * 1024e-6, *(now - then for now, then in zip(used(), before)), *seconds]))
"""


class Probed(NamedTuple):
    """What a pool of simulated agents took."""

    peak_mb: float
    # While the commands ran: the coordinator's CPU time and what it wrote, and all agents' CPU time.
    cpu_ms: float
    written_mb: float
    agents_cpu_ms: float
    # To start, and then for each command.
    seconds: list[float]


def run(bench: Bench) -> None:
    """Each part can be chosen with --only."""
    if bench.wants("simulated"):
        simulated(bench)
    if bench.wants("barrier"):
        barrier(bench)
    if bench.wants("hosts"):
        hosts(bench)


def probe(bench: Bench, nodes: int, commands: list[str], runs: int) -> Probed:
    """The medians of so many runs."""
    starter = ROOT / "tools/mpiexec.crowd"
    pool: Command = [bench.farspan, "pool", f"--hosts=n[1-{nodes}]:50", "--starter", starter]
    timed: Command = ["sh", "-c", 'BEGAN=$(date +%s.%N) exec "$@"', "-", *pool]
    command = isolated([*timed, "--", "/usr/bin/python3", "-S", "-c", PROBE, *commands])
    samples = [json.loads(bench.output(command)) for _ in range(runs)]
    peak, cpu, written, agents, *seconds = map(statistics.median, zip(*samples, strict=True))
    return Probed(peak, cpu, written, agents, seconds)


def barrier(bench: Bench) -> None:
    """A step whose ranks each put 8 bytes into a barrier."""
    step = [f"{quoted(bench.farspan)} run fence 8"]
    few, many = (probe(bench, nodes, step, 3) for nodes in (500, 2000))
    for what, unit, small, large in [
        ("coordinator's CPU", "ms", few.cpu_ms, many.cpu_ms),
        ("coordinator's writes", "MB", few.written_mb, many.written_mb),
        ("coordinator memory", "MB", few.peak_mb, many.peak_mb),
        ("an agent's CPU", "ms", few.agents_cpu_ms / 500, many.agents_cpu_ms / 2000),
    ]:
        bench.row(f"barrier, 2,000 nodes: {what}", large, "4 x 500 nodes", 4 * small, unit, LINEAR)


def simulated(bench: Bench) -> None:
    """Each size beside the one before, times how much larger it is."""
    farspan, lines = quoted(bench.farspan), bench.scratch / "lines"
    # Enough to span a round of heartbeats, which would decide a shorter run.
    lines.write_text("true\n" * 50_000)
    commands = [f"{farspan} run echo", f"{farspan} run --each {quoted(lines)}"]
    figures = {
        nodes: probe(bench, nodes, commands, 3 if nodes < 10_000 else 1)
        for nodes in (500, 2000, 10_000)
    }
    for fewer, nodes in [(500, 2000), (2000, 10_000)]:
        few, many, times = figures[fewer], figures[nodes], nodes // fewer
        for name, unit, small, large in [
            ("start of the agents", "s", few.seconds[0], many.seconds[0]),
            ("a step on all", "s", few.seconds[1], many.seconds[1]),
            ("coordinator memory", "MB", few.peak_mb, many.peak_mb),
        ]:
            peer = f"{times} x {fewer:,} nodes"
            bench.row(f"{name}, {nodes:,} nodes", large, peer, times * small, unit, LINEAR)
        name = f"50,000 steps of one rank, {nodes:,} nodes"
        bench.row(name, many.seconds[2], f"{fewer:,} nodes", few.seconds[2], "s", LINEAR)


def hosts(bench: Bench) -> None:
    """Real agents and real ranks, four to a host."""
    farspan = quoted(bench.farspan)
    commands = [f"{farspan} run -N {nodes} -n {4 * nodes} true" for nodes in (16, 64)]
    over_ssh = shlex.quote("--hosts=node[1-64]")
    commands += ["srun -N 64 -n 256 true", f"{farspan} run {over_ssh} -n 256 true"]
    commands += ["sh -c 'seq 64 | xargs -P 32 -I N ssh -T nodeN true'"]
    with allocation(bench, 64) as job:
        few, many, srun, ssh, logins = medians(bench, job, commands, 3)
    bench.row("256 ranks on 64 hosts", many, "4 x 16 hosts", 4 * few, "ms", LINEAR)
    bench.row("256 ranks on 64 hosts, against srun", many, "srun", srun, "ms", 1)
    bench.row(
        "256 ranks on 64 hosts, over ssh", ssh, "srun", srun, "ms", None, ("bare ssh", logins)
    )

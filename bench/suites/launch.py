"""Starting ranks and carrying their output, beside srun and MPICH's mpiexec.

Each rank is `hostname`, or `cat` of 100 MB in 100-byte lines into a pipe, with the launch included.
Times are medians from hyperfine, with the commands taking turns. On Slurm they run inside an
allocation, and Farspan runs `srun` itself: what it adds is the agents, and two queries of the
controller if the job has had no launch in the last 30 s ("first"; both sides of that row start with a
shell and `rm`). Unlike `mpiexec`, it also keeps a record and a keeper that outlives a killed launcher.

On one machine whole lines are moved from pipe to pipe without being copied. Between nodes they are
encrypted, which `mpiexec` does not do, and here both ends of every link share the same CPUs. The
limit is `bench/sealed`, which does nothing but encrypt four pipes, send them over loopback and decrypt
them, plus the time of an `srun`.
"""

import subprocess
import time
from pathlib import Path

from harness import Bench, Command, isolated
from slurm import allocation, medians, quoted

MEGABYTES = 400


def run(bench: Bench) -> None:
    """Four ranks of `hostname`, and four that each write 100 MB in 100-byte lines."""
    lines = bench.scratch / "lines"
    lines.write_bytes((b"x" * 99 + b"\n") * (MEGABYTES * 2500))
    if bench.wants("local"):
        compare(bench, isolated([]), "local", lines, "-n 4", 101)
        stalled(bench, lines)
    if bench.wants("slurm"):
        bench.build("--package", "farspan-sealed")
        farspan = quoted(bench.farspan)
        first = f'sh -c \'rm -rf "$0"; exec "$@"\' {quoted(bench.scratch / "state/allocations")}'
        with allocation(bench) as job:
            commands = [
                f"{first} srun -N 4 -n 4 hostname",
                f"{first} {farspan} run -N 4 hostname",
                f"{farspan} run -N 4 hostname",
                "srun -N 4 -n 4 hostname",
                f"{farspan} run -N 4 -n 32 hostname",
                "srun -N 4 -n 32 --overcommit hostname",
            ]
            srun_first, ours_first, ours, srun, ours_32, srun_32 = medians(bench, job, commands, 21)
            bench.row("4 ranks on 4 nodes, first", ours_first, "srun", srun_first, "ms", 1 / 1.2)
            bench.row("4 ranks on 4 nodes", ours, "srun", srun, "ms", 1 / 1.2)
            bench.row("32 ranks on 4 nodes", ours_32, "srun", srun_32, "ms", 2)
            compare(bench, job, "4 nodes", lines, "-n 4 -ppn 1", 11)


def compare(bench: Bench, inside: Command, place: str, lines: Path, hydra: str, runs: int) -> None:
    """Start-up and output against Hydra, which is the fastest of the mpiruns at both."""
    launchers = [f"{quoted(bench.farspan)} run -n 4", f"mpiexec.mpich {hydra}"]
    # The same four processes, started by a shell on one machine.
    bare = 'sh -c \'"$@" & "$@" & "$@" & "$@"; wait\' -'
    commands = [f"{each} hostname" for each in [*launchers, bare]]
    ours, theirs, least = medians(bench, inside, commands, runs)
    target, limit = (1, ("a shell", least)) if place == "local" else (None, None)
    bench.row(f"4 ranks, {place}", ours, "mpiexec.mpich", theirs, "ms", target, limit)
    what, carrier, launch = "one shared pipe", bare, []
    if place != "local":
        what, carrier = "srun, cipher and sockets", quoted(bench.release / "sealed")
        launch = ["srun -N 4 -n 4 true"]
    commands = [f"{each} cat {quoted(lines)}" for each in [*launchers, carrier]]
    times = medians(bench, inside, [*commands, *launch], 7)
    ours, theirs, most = (1e3 * MEGABYTES / time for time in [*times[:2], sum(times[2:])])
    name = f"{MEGABYTES} MB of output, {place}"
    bench.row(name, ours, "mpiexec.mpich", theirs, "MB/s", 2, (what, most))


def stalled(bench: Bench, lines: Path) -> None:
    """The coordinator's peak memory when nothing is read for two seconds."""
    settings = ["env", "FARSPAN_SCHEDULER=local", f"FARSPAN_STATE_DIR={bench.scratch}"]
    command: Command = [*settings, bench.farspan, "run", "-n", "4", "cat", lines]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as process:
        time.sleep(2)
        status = Path(f"/proc/{process.pid}/status").read_text()
        received = int(subprocess.check_output(["wc", "-c"], stdin=process.stdout))
    assert received == MEGABYTES * 10**6, received
    peak = int(status.split("VmHWM:")[1].split()[0]) * 1024e-6
    bench.row("coordinator memory, reader stalled", peak, "the limit", 64, "MB", 1)

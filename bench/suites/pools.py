"""Steps in a pool, beside srun and HyperQueue.

Each step is `true`, started by `run --each`, and each is recorded; the record is checked for a step
lost or run twice. HyperQueue, from PyPI, runs one job of 5,000 tasks on one worker with no output
files. `xargs -P` only forks and executes, and takes turns with Farspan on 1,000 commands.
"""

import json
import os
import sys
import time

from harness import PEERS_DIR, Bench, Command, isolated
from slurm import allocation, medians, quoted

# One job of many tasks on one worker, timed from submission to the end.
HYPERQUEUE = """
import os, sys, time
from hyperqueue import Job, LocalCluster
from hyperqueue.cluster import WorkerConfig
with LocalCluster(worker_config=WorkerConfig(cores=len(os.sched_getaffinity(0)))) as cluster:
    client, job = cluster.client(), Job()
    for _ in range(int(sys.argv[1])):
        job.program(["true"], stdout=None, stderr=None)
    start = time.perf_counter()
    client.wait_for_jobs([client.submit(job)])
    print(time.perf_counter() - start)
"""


def run(bench: Bench) -> None:
    """Every step is `true`, and every one is recorded."""
    if bench.wants("rate"):
        ours, _ = rate(bench, 10_000)
        bench.row("trivial steps", ours, "HyperQueue", hyperqueue(bench, 5000), "1/s", 2)
        (lines := bench.scratch / "lines").write_text("true\n" * 1000)
        commands = [f"{quoted(bench.farspan)} run --each {quoted(lines)}"]
        commands += [f"xargs -a {quoted(lines)} -n 1 -P {len(os.sched_getaffinity(0))} true"]
        each, xargs = (1e6 / time for time in medians(bench, [], commands, 7))
        bench.row("trivial steps, against no record", each, "xargs -P", xargs, "1/s")
    if bench.wants("slurm"):
        on_slurm(bench)
    if bench.wants("scale"):
        few, _ = rate(bench, 10_000)
        many, pool = rate(bench, 100_000)
        bench.row("100,000 steps", many, "10,000 steps", few, "1/s", 0.9)
        status = bench.milliseconds([bench.farspan, "status", f"{pool}.99999"])
        bench.row("status of one step in 100,000", status, "the limit", 50, "ms", 1)


def rate(bench: Bench, count: int) -> tuple[float, str]:
    """Steps a second through a new pool, and its id. The record must show that each ran once."""
    commands = bench.scratch / "commands"
    commands.write_text("".join(f"true {number}\n" for number in range(count)))
    script = 'echo "$FARSPAN_POOL"; exec "$0" run --each "$1"'
    start = time.perf_counter()
    command: Command = [bench.farspan, "pool", "--", "sh", "-c", script, bench.farspan, commands]
    pool = bench.output(command, timeout=900).strip()
    seconds = time.perf_counter() - start
    steps = json.loads(bench.output([bench.farspan, "status", "--json", pool]))[0]["steps"]
    ran = [int(step["command"][1]) for step in steps if step["state"] == "succeeded"]
    assert ran == list(range(count)), "steps were lost or run twice"
    return count / seconds, pool


def hyperqueue(bench: Bench, count: int) -> float:
    """HyperQueue's tasks a second, with no files for their output."""
    python = PEERS_DIR / "hyperqueue/bin/python"
    if not python.exists():
        bench.output([sys.executable, "-m", "venv", python.parent.parent])
        bench.output([python, "-m", "pip", "install", "--quiet", "hyperqueue"])
    # Its worker finds the server by the machine's name.
    named = ["unshare", "--uts", "sh", "-c", 'hostname localhost && exec "$@"', "-"]
    command: Command = ["env", "-C", bench.scratch, *named, python, "-c", HYPERQUEUE, str(count)]
    return count / float(bench.output(isolated(command)).split()[-1])


def on_slurm(bench: Bench) -> None:
    """Farspan's steps are timed inside a pool, and srun's in the same kind of job without one."""
    farspan, commands = quoted(bench.farspan), bench.scratch / "commands"
    commands.write_text("true\n" * 2000)
    sruns = "sh -c 'seq 64 | xargs -P 16 -I{} srun --exact -N 1 -n 1 true'"
    with allocation(bench) as job:
        pool: Command = [*job, bench.farspan, "pool", "--"]
        [ours] = medians(bench, pool, [f"{farspan} run -N 4 true"], 101)
        [theirs] = medians(bench, job, ["srun -N 4 -n 4 true"], 21)
        bench.row("a four-node step", ours, "srun", theirs, "ms", 10)
        [ours] = medians(bench, pool, [f"{farspan} run --each {quoted(commands)}"], 3)
        [theirs] = medians(bench, job, [sruns], 3)
        bench.row(
            "trivial steps on 4 nodes", 2e6 / ours, "16 sruns at once", 64e3 / theirs, "1/s", 20
        )

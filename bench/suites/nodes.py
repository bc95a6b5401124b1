"""The node planner: replaying a million jobs, and how that grows.

The trace has a job a second, of half an hour on average, one in eleven on several nodes. It is
replayed under two configurations of ten machine types at once: on a cluster with room, and on one
whose queue only grows. There is no peer.
"""

import json
import random
import time
from pathlib import Path

from harness import Bench

# CPUs, and GiB for each.
TYPES = [(2, 2), (8, 2), (32, 2), (2, 4), (4, 4), (16, 4), (64, 4), (2, 8), (4, 8), (16, 8)]


def configuration(bench: Bench, count: int, policy: str) -> Path:
    """`count` nodes of each type, as `plan` defines them."""
    machines = [
        {"name": f"cpu{cpus}x{gib}", "guestCpus": cpus, "memoryMb": cpus * gib * 1024}
        for cpus, gib in TYPES
    ]
    catalog, out = bench.scratch / "catalog.json", bench.scratch / f"{policy}-{count}"
    catalog.write_text(json.dumps(machines))
    types = ",".join(str(machine["name"]) for machine in machines)
    flags = f"--types {types} --count {count} --policy {policy} --write".split()
    bench.output([bench.farspan, "nodes", "plan", "--catalog", catalog, "--out", out, *flags])
    return out / "nodes.conf"


def trace(bench: Bench, jobs: int) -> Path:
    """`sacct` output: a job a second, of half an hour on average, one in eleven on several nodes."""
    path = bench.scratch / f"trace-{jobs}"
    if path.exists():
        return path
    draw, now = random.Random(1), 1.77e9
    with path.open("w") as file:
        file.write("JobIDRaw|Partition|Submit|Start|End|ReqNodes|ReqCPUS|ReqMem|ReqTRES\n")
        for job in range(jobs):
            now += draw.expovariate(1)
            start, end = (
                time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(moment))
                for moment in (now, now + min(86400, draw.lognormvariate(6.5, 1.5)))
            )
            nodes = draw.choice([1] * 30 + [2, 4, 16])
            cpus = nodes * draw.choice([1, 1, 1, 2, 4, 8, 16])
            memory = f"{cpus * draw.choice([1, 2, 4, 8])}G"
            asked = f"{nodes}|{cpus}|{memory}|billing={cpus},cpu={cpus},mem={memory},node={nodes}"
            file.write(f"{job}|on-demand|{start}|{start}|{end}|{asked}\n")
    return path


def run(bench: Bench) -> None:
    """Two configurations at once: on a cluster with room, and on one whose queue only grows."""
    for name, count in [("10,000 nodes", 1000), ("200 nodes, overloaded", 20)]:
        if not bench.wants(name):
            continue
        configs = [configuration(bench, count, policy) for policy in ("percent", "nominal")]
        few, many = (
            bench.milliseconds([bench.farspan, "nodes", "replay", jobs, *configs], runs=1) / 1e3
            for jobs in (trace(bench, 100_000), trace(bench, 1_000_000))
        )
        bench.row(f"a million jobs, {name}", many, "ten seconds", 10, "s", 1)
        bench.row(f"growth, {name}", many, "10 x 100,000 jobs", 10 * few, "s", 1 / 1.3)

"""A real Slurm cluster for the suites that time launches. It needs root."""

import json
import os
import shlex
import statistics
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from harness import ROOT, Bench, Command, Failed


@contextmanager
def allocation(bench: Bench, nodes: int = 4) -> Iterator[Command]:
    """Brings the cluster up, and gives the words that run a command in a job that has all of it."""
    if os.geteuid() != 0:
        raise Failed("the Slurm cluster needs root")
    tool = ["env", f"CLUSTER_DIR={tempfile.mkdtemp(dir='/tmp')}", str(ROOT / "tools/cluster")]
    try:
        bench.output([*tool, "up", str(nodes)])
        job = ["salloc", "--quiet", f"--nodes={nodes}", "--exclusive"]
        yield [*tool, "exec", "env", "-u", "FARSPAN_SCHEDULER", *job]
    finally:
        bench.output([*tool, "down"])


def medians(bench: Bench, inside: Command, commands: Sequence[str], runs: int) -> list[float]:
    """The median time of each command in milliseconds, all timed by hyperfine under `inside`.

    They take turns, after one turn to warm up, so that a drift in the machine's speed is shared.
    """
    results = bench.scratch / "times.json"
    hyperfine: Command = ["hyperfine", "-N", "--output=pipe", "--runs=1", "--export-json", results]
    bench.output([*inside, *hyperfine, *list(commands) * (runs + 1)], timeout=900)
    times = [1e3 * result["median"] for result in json.loads(results.read_text())["results"]]
    count = len(commands)
    return [statistics.median(times[count + first :: count]) for first in range(count)]


def quoted(path: Path) -> str:
    """A path as one word of a command line."""
    return shlex.quote(str(path))

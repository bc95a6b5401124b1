"""A real four-node Slurm cluster for the suites that time launches. It needs root."""

import json
import os
import shlex
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from harness import ROOT, Bench, Command, Failed


@contextmanager
def allocation(bench: Bench) -> Iterator[Command]:
    """Brings the cluster up, and gives the words that run a command in a job that has all of it."""
    if os.geteuid() != 0:
        raise Failed("the Slurm cluster needs root")
    tool = ["env", f"CLUSTER_DIR={tempfile.mkdtemp(dir='/tmp')}", str(ROOT / "tools/cluster")]
    try:
        bench.output([*tool, "up", "4"])
        job = ["salloc", "--quiet", "--nodes=4", "--exclusive"]
        yield [*tool, "exec", "env", "-u", "FARSPAN_SCHEDULER", *job]
    finally:
        bench.output([*tool, "down"])


def medians(bench: Bench, inside: Command, commands: Sequence[str], runs: int) -> list[float]:
    """The median time of each command in milliseconds, all timed by hyperfine under `inside`."""
    results = bench.scratch / "times.json"
    hyperfine: Command = ["hyperfine", "-N", "--output=pipe", "--warmup=1", f"--runs={runs}"]
    bench.output([*inside, *hyperfine, "--export-json", results, *commands], timeout=900)
    return [1e3 * result["median"] for result in json.loads(results.read_text())["results"]]


def quoted(path: Path) -> str:
    """A path as one word of a command line."""
    return shlex.quote(str(path))

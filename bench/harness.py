"""What `bench/compare` and its suites share.

A suite is a file in `suites/` with a function `run(bench: Bench) -> None`, which measures both sides
and calls `bench.row` for each figure. Its docstring is a summary line and then its method, which the
comparison page prints. With `--repeat` it is run several times, and the row with the median ratio is
printed.
"""

from __future__ import annotations

import argparse
import json
import os
import re
import runpy
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import page
from rows import Limit, Row

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent
PEERS_DIR = Path(os.environ.get("PEERS_DIR", Path(tempfile.gettempdir()) / "peers"))

FABRIC = {"FARSPAN_TRANSPORT": "fabric", "FARSPAN_PROVIDER": "tcp"}
# Farspan's settings for each of the peer kit's transports.
TRANSPORTS = {"shm": {}, "tcp": FABRIC}

Command = Sequence[str | Path]
Environment = Mapping[str, str]


class Failed(Exception):
    """A command that a suite needs did not work."""


@dataclass(frozen=True)
class Figure:
    """One line of the peer kit's output."""

    peer: str
    transport: str
    metric: str
    value: float
    unit: str


@dataclass
class Bench:
    """A suite's view of the run."""

    release: Path
    scratch: Path
    only: re.Pattern[str]
    builds: bool
    rows: list[Row] = field(default_factory=list)

    @property
    def farspan(self) -> Path:
        """The release binary."""
        return self.release / "farspan"

    def wants(self, name: str) -> bool:
        """Whether `--only` asks for the part of a suite with this name."""
        return self.only.search(name) is not None

    def build(self, *arguments: str) -> None:
        """Runs `cargo build --release`, unless `--no-build` was given."""
        if self.builds:
            subprocess.run(
                ["cargo", "build", "--release", "--quiet", *arguments], cwd=ROOT, check=True
            )

    def output(self, command: Command, env: Environment | None = None, timeout: float = 300) -> str:
        """Runs a command that must succeed, with Farspan kept on this machine, and gives its output."""
        local = {"FARSPAN_SCHEDULER": "local", "FARSPAN_STATE_DIR": str(self.scratch / "state")}
        done = subprocess.run(
            command,
            env={**os.environ, **local, **(env or {})},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=timeout,
            check=False,
        )
        if done.returncode != 0:
            raise Failed(
                f"{shlex.join(map(str, command))} ended with {done.returncode}:\n{done.stderr}"
            )
        return done.stdout

    def milliseconds(
        self, command: Command, env: Environment | None = None, runs: int = 11
    ) -> float:
        """The median time of a command, after one run to warm up."""
        times = []
        for _ in range(runs + 1):
            start = time.perf_counter()
            self.output(command, env)
            times.append(time.perf_counter() - start)
        return 1e3 * statistics.median(times[1:])

    def ours(
        self, metrics: Sequence[str], *arguments: str, env: Environment | None = None
    ) -> dict[str, float]:
        """Runs `farspan bench` with these further arguments."""
        command: Command = [
            self.farspan,
            "bench",
            "--json",
            "--only",
            ",".join(metrics),
            *arguments,
        ]
        figures: dict[str, float] = json.loads(self.output(isolated(command), env))
        return figures

    def peers(
        self, peers: str, transports: str, metrics: Sequence[str], env: Environment | None = None
    ) -> list[Figure]:
        """Runs the peer kit on the peers and transports that match. Those that fail are named and left out."""
        command: Command = [
            HERE / "peers/run",
            f"^({peers})$",
            f"^({transports})$",
            f"^({'|'.join(metrics)})$",
        ]
        figures = []
        for line in self.output(
            command, {"PEERS_DIR": str(PEERS_DIR), **(env or {})}, timeout=1800
        ).splitlines():
            peer, transport, metric, value, unit = line.split()
            if value in ("FAIL", "SKIP"):
                print(f"  left out: {line}", file=sys.stderr)
            else:
                figures.append(Figure(peer, transport, metric, float(value), unit))
        return figures

    def row(
        self,
        name: str,
        ours: float,
        peer: str,
        theirs: float,
        unit: str,
        target: float | None = None,
        limit: Limit | None = None,
    ) -> None:
        """Records a figure. `target` is the least ratio wanted: within 1.2x of a peer is `1 / 1.2`."""
        self.rows.append(Row(name, ours, peer, theirs, unit, target, limit))

    def against_best(
        self,
        name: str,
        ours: float,
        figures: Sequence[Figure],
        metric: str,
        target: float | None,
        limit: Limit | None = None,
    ) -> None:
        """Records a figure beside the best that any of the peers had for `metric`."""
        rows = [
            Row(
                name,
                ours,
                f"{figure.peer} {figure.transport}",
                figure.value,
                figure.unit,
                target,
                limit,
            )
            for figure in figures
            if figure.metric == metric
        ]
        if rows:
            self.rows.append(min(rows, key=lambda row: row.ratio))
        else:
            print(f"  no peer for {name}; `bench/peers/run setup` installs more", file=sys.stderr)


def limit_in(figures: Sequence[Figure], metric: str, what: str) -> Limit | None:
    """The figure for `metric`, if there is one, as a limit."""
    return next(((what, figure.value) for figure in figures if figure.metric == metric), None)


def isolated(command: Command) -> Command:
    """The command in a network namespace of its own, which has only loopback."""
    as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
    return [
        "unshare",
        *as_root,
        "--net",
        "sh",
        "-c",
        'ip link set lo up && exec "$@"',
        "-",
        *command,
    ]


def main() -> int:
    """Runs the suites that the command line names. The status is 1 if a target was missed."""
    suites = {
        path.stem: runpy.run_path(str(path)) for path in sorted((HERE / "suites").glob("*.py"))
    }
    summaries = "\n".join(
        f"  {name:<14}{suite['__doc__'].splitlines()[0]}" for name, suite in suites.items()
    )
    parser = argparse.ArgumentParser(
        description="Runs Farspan and its peers side by side. A ratio is how many times better Farspan is.",
        epilog=f"suites:\n{summaries}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("suite", nargs="*", help="default: all")
    parser.add_argument(
        "--only", type=re.compile, default="", metavar="REGEX", help="only the parts that match"
    )
    parser.add_argument(
        "--repeat", type=int, default=1, metavar="N", help="print the median ratio of N runs"
    )
    parser.add_argument("--no-build", action="store_true", help="use the release build as it is")
    parser.add_argument("--page", action="store_true", help="write the suites into docs/speed.md")
    arguments = parser.parse_args()
    if arguments.page and arguments.only.pattern:
        parser.error("--page writes whole suites, so it cannot go with --only")
    if unknown := [name for name in arguments.suite if name not in suites]:
        parser.error(f"there is no suite {unknown[0]!r}; there are {', '.join(suites)}")

    release = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")).resolve() / "release"
    status = 0
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(release, Path(scratch), arguments.only, not arguments.no_build)
        bench.build()
        for name in arguments.suite or suites:
            print(
                f"\n{name:<42}{'Farspan':>10} {'peer':>10} {'':<27}{'ratio':>9} {'target':>7}",
                flush=True,
            )
            whole = True
            try:
                for _ in range(arguments.repeat):
                    suites[name]["run"](bench)
            except (Failed, subprocess.TimeoutExpired) as error:
                print(f"  failed: {error}", file=sys.stderr)
                status, whole = 1, False
            figures = [
                sorted((row for row in bench.rows if row.name == title), key=lambda row: row.ratio)
                for title in dict.fromkeys(row.name for row in bench.rows)
            ]
            for repeats in figures:
                median = repeats[(len(repeats) - 1) // 2]
                print(median, flush=True)
                status |= median.missed
            if arguments.page and whole and figures:
                page.update(ROOT / "docs/speed.md", name, suites[name]["__doc__"].strip(), figures)
            bench.rows.clear()
    return status

"""An ensemble, beside SmartSim and PSI/J.

Each member is `/bin/true`, with a directory and a file for its output. The peers come from PyPI and
use their local launchers. Farspan's time is that of the whole command; the peers' leaves out starting
Python. SmartSim's launcher sleeps for 0.2 s after starting each member, which is nearly all of its
time. Python against the command line is the median of seven pairs.
"""

import sys
import tempfile
import time
from pathlib import Path

from harness import PEERS_DIR, Bench, Command, isolated
from package import interpreter

MEMBERS = 1000

FLOW = """
[ensemble.sim]
command = ["/bin/true", "{replica}"]
replicas = COUNT
"""

PYTHON = """
import sys, farspan
with farspan.Pool(directory="out") as pool:
    sim = pool.ensemble("sim", ["/bin/true", "{replica}"], replicas=int(sys.argv[1]))
    assert sum(result.ok for result in sim.as_completed()) == int(sys.argv[1])
"""

# Its clock stops when the last member has been started: it would poll for seconds to see the end.
SMARTSIM = """
import os, sys, time
from smartsim import Experiment
start = time.perf_counter()
experiment = Experiment("out", launcher="local")
experiment.telemetry.disable()
settings = experiment.create_run_settings("/bin/true")
sim = experiment.create_ensemble("sim", run_settings=settings, replicas=int(sys.argv[1]))
experiment.generate(sim)
experiment.start(sim, block=False)
print(time.perf_counter() - start, flush=True)
os._exit(0)
"""

PSIJ = """
import pathlib, sys, time
from psij import Job, JobExecutor, JobSpec, JobState
executor = JobExecutor.get_instance("local")
start, jobs = time.perf_counter(), []
for member in range(int(sys.argv[1])):
    directory = pathlib.Path("out", str(member)).absolute()
    directory.mkdir(parents=True)
    spec = JobSpec("/bin/true", [str(member)], directory=directory, stdout_path=directory / "log")
    jobs.append(Job(spec))
    executor.submit(jobs[-1])
assert all(job.wait().state == JobState.COMPLETED for job in jobs)
print(time.perf_counter() - start)
"""


def run(bench: Bench) -> None:
    """Installs the peers with pip."""
    for name, package, script, count, target in [
        ("SmartSim", "smartsim", SMARTSIM, 100, 10),
        ("PSI/J", "psij-python", PSIJ, MEMBERS, 2),
    ]:
        if bench.wants(package):
            theirs = count / peer(bench, package, script, count)
            ours = MEMBERS / command_line(bench, MEMBERS)
            bench.row(f"1,000 members ({count} for the peer)", ours, name, theirs, "1/s", target)
    if bench.wants("python"):
        python = interpreter(bench)
        pairs = [
            (
                timed(bench, [*python, "-c", PYTHON, str(MEMBERS)])[0],
                command_line(bench, MEMBERS),
            )
            for _ in range(7)
        ]
        ours, theirs = sorted(pairs, key=lambda pair: pair[0] / pair[1])[len(pairs) // 2]
        bench.row("1,000 members from Python", ours, "farspan flow", theirs, "s", 1 / 1.1)
    if bench.wants("floor"):
        bare, _ = timed(bench, ["sh", "-c", f'seq {MEMBERS} | xargs -n 1 -P "$(nproc)" /bin/true'])
        bench.row(
            "1,000 members, against no files", command_line(bench, MEMBERS), "xargs -P", bare, "s"
        )
    if bench.wants("scale"):
        few, many = (count / command_line(bench, count) for count in (2000, 20_000))
        bench.row("20,000 members", many, "2,000 members", few, "1/s")


def timed(bench: Bench, command: Command, flow: str = "") -> tuple[float, str]:
    """The seconds that a command takes in a new directory, and its output."""
    directory = Path(tempfile.mkdtemp(dir=bench.scratch))
    (directory / "flow.toml").write_text(flow)
    start = time.perf_counter()
    output = bench.output(["env", "-C", directory, *command], {"HOME": str(directory)})
    return time.perf_counter() - start, output


def command_line(bench: Bench, count: int) -> float:
    """The seconds that `farspan flow` takes."""
    flow = FLOW.replace("COUNT", str(count))
    seconds, table = timed(bench, [bench.farspan, "flow", "flow.toml"], flow)
    assert table.splitlines()[1].split()[2] == str(count), table
    return seconds


def environment(bench: Bench, name: str) -> Path:
    """The interpreter of a virtual environment."""
    python = PEERS_DIR / name / "bin/python"
    if not python.exists():
        bench.output([sys.executable, "-m", "venv", python.parent.parent])
    return python


def peer(bench: Bench, package: str, script: str, count: int) -> float:
    """The seconds that a peer says it took, on its local launcher."""
    python = environment(bench, package)
    bench.output([python, "-m", "pip", "install", "--quiet", package])
    return float(timed(bench, isolated([python, "-c", script, str(count)]))[1].split()[-1])

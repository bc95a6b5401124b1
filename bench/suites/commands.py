"""Every command, and its Python form, on a usual input and on ten times that.

A row gives the median time of the larger, beside ten times that of the smaller, so a ratio of 1 is
linear growth. Starting the process, or Python, is included. The long records repeat the lines of one
real step. Commands that take no input stand beside `true`, and those that ask Slurm beside Slurm's
own. `doctor` loads libfabric, as `fi_info` does (Debian has it in `libfabric-bin`).
`submit` follows `sbatch` with `squeue`, to refuse a
size that Slurm would keep queued for ever. `env` starts an agent on each node, to see what the job has
there. Python's `submit`, `signal` and `kill` are timed inside one program, beside a command that it runs.
"""

import json
import os
import re
import shlex
import tempfile
from collections.abc import Callable
from pathlib import Path

from harness import Bench, Command, isolated
from package import interpreter
from slurm import allocation, medians, quoted

# How many times better than linear growth each must be, which leaves room for noise.
LINEAR = 1 / 1.3

PYTHON = {
    "Pool.run, one by one": (20, "with Pool() as p: [p.run(['true']) for _ in range(N)]"),
    "Pool.start": (100, "with Pool() as p: [p.start(['true']) for _ in range(N)]"),
    "Pool.ensemble": (100, "with Pool() as p: p.ensemble('e', ['true'], replicas=N).wait()"),
    "Pool.service": (2, "with Pool(ranks=N) as p: [p.service(f's{n}', ['sleep', '99']).ready() for n in range(N)]"),
    "Job.status and wait": (10_000, "job = attach('stepsN'); job.status(); job.wait()"),
    "Job.logs": (10, "attach('outputN').logs()"),
}  # fmt: skip

# Runs in a pool on Slurm, and prints each call with its peer and the median milliseconds of both.
CALLS = """
import json, signal, statistics, subprocess, time
from farspan import attach, submit
def said(*words):
    return subprocess.run(words, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()
times = {}
def timed(name, call, *arguments):
    start = time.perf_counter()
    result = call(*arguments)
    times.setdefault(name, []).append(1e3 * (time.perf_counter() - start))
    return result
for _ in range(11):
    timed("Job.kill, queued", timed("farspan.submit", submit, "true").kill)
    timed("scancel", said, "scancel", timed("sbatch", said, "sbatch", "--parsable", "--wrap=true"))
    ours, theirs = (said("farspan", "run", "-n1", "--detach", "sleep", "99") for _ in range(2))
    while attach(theirs).status().state != "running" or attach(ours).status().state != "running":
        time.sleep(0.01)
    timed("Job.signal, a step", attach(ours).signal, signal.SIGCONT)
    timed("farspan kill --signal", said, "farspan", "kill", "--signal=CONT", theirs)
    timed("Job.kill, a step", attach(ours).kill)
    timed("farspan kill", said, "farspan", "kill", theirs)
print(json.dumps({name: statistics.median(each) for name, each in times.items()}))
"""
CALL_PEERS = {
    "farspan.submit": "sbatch",
    "Job.kill, queued": "scancel",
    "Job.signal, a step": "farspan kill --signal",
    "Job.kill, a step": "farspan kill",
}


def run(bench: Bench) -> None:
    """Each part can be chosen with --only."""
    (bench.scratch / "state/jobs").mkdir(parents=True, exist_ok=True)
    for part in (starting, records, planning, python, batch):
        if bench.wants(part.__name__):
            part(bench)


def grows(
    bench: Bench,
    name: str,
    usual: int,
    unit: str,
    command: Callable[[int], str],
    inside: Command = (),
    runs: int = 3,
) -> None:
    """Times a command at both sizes, with `farspan` in its PATH, in a directory of its own."""
    path = f"PATH={bench.release}:{os.environ['PATH']}"
    place: Command = ["env", "-C", tempfile.mkdtemp(dir=bench.scratch), path]
    commands = [command(usual), command(10 * usual)]
    few, many = medians(bench, [*(inside or isolated([])), *place], commands, runs)
    bench.row(f"{name}: {10 * usual:,} {unit}", many, f"10 x {usual:,}", 10 * few, "ms", LINEAR)


def written(bench: Bench, name: str, text: str) -> str:
    """A new file, as a word of a command."""
    (bench.scratch / name).write_text(text)
    return quoted(bench.scratch / name)


def starting(bench: Bench) -> None:
    """Commands that start processes."""

    def each(count: int) -> str:
        return "farspan run --each " + written(bench, f"each{count}", "true\n" * count)

    def flow(count: int) -> str:
        text = f'[ensemble.e]\ncommand = ["true"]\nreplicas = {count}\n'
        path = written(bench, f"flow{count}.toml", text)
        return "sh -c " + shlex.quote(f"farspan flow --directory $(mktemp -d -p .) {path}")

    def detached(then: str, program: str) -> Callable[[int], str]:
        script = f"ids=$(for i in $(seq $0); do farspan run -n 1 --detach {program}; done); {then}"
        return lambda count: f"farspan pool -n {count} -- sh -c {shlex.quote(script)} {count}"

    grows(bench, "run", 16, "ranks", lambda count: f"farspan run -n {count} true")
    grows(bench, "hello", 2, "locales", lambda count: f"farspan hello -n {count}")
    bench_tables = "farspan bench --only histo --table-mib {}".format
    grows(bench, "bench --only histo", 8, "MiB tables", bench_tables)
    grows(bench, "run --each", 100, "lines", each)
    grows(bench, "flow", 100, "members", flow)
    grows(bench, "run --detach and wait", 10, "steps", detached("farspan wait", "true"))
    grows(bench, "run --detach and kill", 10, "steps", detached("farspan kill $ids", "sleep 99"))


def recorded(bench: Bench, name: str, script: str) -> Path:
    """The directory of a real pool, which `name` then leads to."""
    jobs = bench.scratch / "state/jobs"
    if not (jobs / name).exists():
        words = f'echo "$FARSPAN_POOL"; farspan="$0"; {script} >/dev/null'
        pool = bench.output([bench.farspan, "pool", "--", "sh", "-c", words, bench.farspan])
        (jobs / name).symlink_to(pool.strip())
    return jobs / name


def with_steps(bench: Bench, count: int) -> str:
    """A job whose record has the lines of one real step, so many times."""
    record = recorded(bench, f"steps{count}", '"$farspan" run -n 1 true') / "0.jsonl"
    lines = record.read_text().splitlines(keepends=True)
    if len(lines) == 6:
        step = "".join(lines[2:5])
        copies = (step.replace('{"step":0,', f'{{"step":{number},') for number in range(count))
        record.write_text("".join([*lines[:2], *copies, lines[5]]))
    return f"steps{count}"


def with_output(bench: Bench, megabytes: int) -> str:
    """A job that has kept so much output."""
    program = f"sh -c 'yes {'x' * 99} | head -c {megabytes}000000'"
    recorded(bench, f"output{megabytes}", f'"$farspan" wait $("$farspan" run --detach {program})')
    return f"output{megabytes}"


def records(bench: Bench) -> None:
    """Commands that read records."""

    def of_job(words: str) -> Callable[[int], str]:
        return lambda count: "farspan " + words.format(with_steps(bench, count), count // 2)

    def listing(count: int) -> str:
        jobs, model = bench.scratch / f"jobs{count}/jobs", recorded(bench, "model", "true")
        for number in range(count * (not jobs.exists())):
            (jobs / f"j{number}").mkdir(parents=True)
            os.link(model / "0.jsonl", jobs / f"j{number}/0.jsonl")
        return f"env FARSPAN_STATE_DIR={quoted(jobs.parent)} farspan status"

    for words in [
        "status {}",
        "status --json {}",
        "status {}.{}",
        "wait {}",
        "logs {}",
        "report {}",
    ]:
        name = re.sub(r"{}\.{}", "STEP", words).replace("{}", "JOB")
        grows(bench, name, 10_000, "steps", of_job(words))
    grows(bench, "logs JOB", 10, "MB", lambda size: f"farspan logs {with_output(bench, size)}")
    grows(bench, "status", 1000, "jobs", listing)


def planning(bench: Bench) -> None:
    """Commands that start nothing. `nodes replay` has a suite of its own."""
    machine = {"name": "cpu8", "guestCpus": 8, "memoryMb": 32768}
    catalog = written(bench, "types.json", json.dumps([machine]))

    def nodes(verb: str) -> Callable[[int], str]:
        def command(count: int) -> str:
            line = "NodeName=n{} CPUs=8 RealMemory=28000 State=CLOUD Feature=cpu8\n"
            text = "SelectTypeParameters=CR_CPU_Memory\nTaskPlugin=task/cgroup\n"
            text += "".join(map(line.format, range(count)))
            text += "PartitionName=main Nodes=ALL Default=YES DefMemPerCPU=3500\n"
            written(bench, "cgroup.conf", "ConstrainRAMSpace=yes\n")
            return (
                f"farspan nodes {verb} --catalog {catalog} {written(bench, f'{count}.conf', text)}"
            )

        return command

    def dry_run(count: int) -> str:
        return f"farspan run --dry-run --hosts n[1-{count}]:8 true"

    grows(bench, "run --dry-run", 1000, "hosts", dry_run)
    for verb in ("check", "plan", "fit"):
        grows(bench, f"nodes {verb}", 1000, "lines", nodes(verb))
    farspan = quoted(bench.farspan)
    pages = quoted(bench.scratch / "man")
    names = [
        "--version",
        "pool -- true",
        "completions bash",
        "completions zsh",
        "man DIR",
        "doctor",
    ]
    commands = [f"{farspan} {name.replace('DIR', pages)}" for name in names]
    *times, doctor, floor, fi_info = medians(
        bench, isolated([]), [*commands, "true", "fi_info"], 11
    )
    for name, time in zip(names[:-1], times, strict=True):
        bench.row(name, time, "true", floor, "ms")
    bench.row("doctor", doctor, "fi_info", fi_info, "ms")


def python(bench: Bench) -> None:
    """Each call, in a program of its own."""
    words = interpreter(bench)
    for size in (1, 10):
        with_steps(bench, 10_000 * size)
        with_output(bench, 10 * size)
    units = ["steps", "steps", "members", "services", "steps", "MB"]
    for (name, (usual, code)), unit in zip(PYTHON.items(), units, strict=True):

        def command(count: int, code: str = code) -> str:
            program = "from farspan import Pool, attach\n" + code.replace("N", str(count))
            return shlex.join([*words, "-c", program])

        grows(bench, name, usual, unit, command)


def batch(bench: Bench) -> None:
    """Commands that ask Slurm, beside its own. The jobs stay queued behind the allocation."""
    farspan, python_words = quoted(bench.farspan), interpreter(bench)
    with allocation(bench) as job:
        inside: Command = [*job, "env", "-C", bench.scratch]
        pairs = [
            ("submit", "true", ""),
            ("submit -N 2 --mem 1G", "-N 2 --mem 1G true", "-N 2 --mem 1G"),
            ("submit an array of 300", "--array=1-300 true", "--array=1-300"),
        ]
        for name, ours, theirs in pairs:
            commands = [f"{farspan} submit {ours}", f"sbatch {theirs} --wrap true"]
            script = '"$@" && scancel --state=pending --me'
            times = medians(bench, [*inside, "sh", "-c", script, "-"], commands, 11)
            bench.row(name, times[0], "sbatch", times[1], "ms")
        script = f'{farspan} submit --array=1-300 true >id && "$@" && scancel --state=pending --me'
        commands = [f"sh -c '{farspan} status $(cat id)'", "sh -c 'squeue -r -j $(cat id)'"]
        commands += [f"{farspan} env", "srun true"]
        times = medians(bench, [*inside, "sh", "-c", script, "-"], commands, 5)
        bench.row("status of an array of 300", times[0], "squeue", times[1], "ms")
        bench.row("env", times[2], "srun true", times[3], "ms")
        path = f"PATH={bench.release}:/usr/bin"
        program: Command = [path, bench.farspan, "pool", "--", *python_words, "-c", CALLS]
        calls = json.loads(bench.output([*inside, *program]))
        for name, peer in CALL_PEERS.items():
            bench.row(name, calls[name], peer, calls[peer], "ms")

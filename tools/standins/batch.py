"""What the stand-ins share: a queue whose jobs and tasks are real processes on the nodes."""

import contextlib
import os
import pwd
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from calls import TICK, Env

CLUSTER = Path(os.environ["CLUSTER_DIR"])
NODES = (CLUSTER / "etc/nodes").read_text().split()
CPUS = 8
USER = pwd.getpwnam("hpc")
KILL_DELAY = 5.0


class Task:
    """A session on a node, as the ordinary user."""

    def __init__(
        self, host: str, argv: Sequence[str], env: Env, cwd: str, out: Sequence[int]
    ) -> None:
        init = "1"
        if host != "login":
            init = (CLUSTER / f"run/{host}.pid").read_text().split()[0]
        enter = ["/usr/bin/nsenter", "-t", init, "-n", "-u", "-i", "-m", "-p"]
        user = ["-S", str(USER.pw_uid), "-G", str(USER.pw_gid), f"--wdns={cwd}"]
        self.process = subprocess.Popen(
            [*enter, *user, "--", *argv],
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=out[0],
            stderr=out[-1],
            start_new_session=True,
        )

    def status(self) -> int | None:
        """Negative for a signal."""
        return self.process.poll()

    def send(self, number: int) -> None:
        if self.status() is not None:
            return
        # nsenter leads the session, and only reports how its child ends.
        for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
            with contextlib.suppress(ProcessLookupError):
                if pid != self.process.pid and os.getsid(pid) == self.process.pid:
                    os.kill(pid, number)
        self.process.send_signal(signal.SIGCONT)


def ended(tasks: Sequence[Task]) -> Callable[[], bool]:
    return lambda: all(task.status() is not None for task in tasks)


def worst(tasks: Sequence[Task]) -> int:
    statuses = [task.status() or 0 for task in tasks]
    return max(status if status >= 0 else 128 - status for status in statuses)


@dataclass
class Chunk:
    cpus: int = 1
    ranks: int = 1
    memory: int = 0  # MiB
    host: str = ""


def place(chunks: Sequence[Chunk], scatter: bool) -> bool:
    """Unless told to scatter, fills one host before the next. Jobs do not compete."""
    free = dict.fromkeys(NODES, CPUS)
    for chunk in chunks:
        chunk.host = next((host for host in free if free[host] >= chunk.cpus), "")
        if not chunk.host:
            return False
        free[chunk.host] -= CPUS if scatter else chunk.cpus
    return True


@dataclass(eq=False)
class Job:
    """A job, or one element of an array."""

    number: int
    index: int | None
    chunks: list[Chunk]
    fits: bool
    script: Path
    output: str
    env: Env
    cwd: str
    limit: int  # seconds, or 0
    after: list[tuple[bool, list["Job"]]]
    held: bool = False
    throttle: int = 0
    state: str = "queued"  # then running, then ended
    why: str = ""  # deleted, orphaned, time, memory or requeued
    status: int | None = None
    started: float = 0.0
    kill_at: float = float("inf")
    log: int = -1
    tasks: list[Task] = field(default_factory=list)

    def is_stopped(self) -> bool:
        return bool(self.why)

    def hosts(self) -> list[str]:
        return list(dict.fromkeys(chunk.host for chunk in self.chunks))

    def spawn(self, host: str, argv: Sequence[str], env: Env, cwd: str, out: Sequence[int]) -> Task:
        self.tasks.append(Task(host, argv, env, cwd, out))
        return self.tasks[-1]

    def send(self, number: int) -> None:
        for task in list(self.tasks):
            task.send(number)

    def stop(self, why: str, number: int = signal.SIGTERM) -> None:
        self.why = why
        self.kill_at = min(self.kill_at, time.time() + KILL_DELAY)
        self.send(number)


def elements(indices: Sequence[int]) -> Sequence[int | None]:
    """A job that is not an array is one element without an index."""
    return indices or (None,)


class Site:
    """A scheduler. Each of `commands` is a method that takes a Call."""

    commands: Sequence[str] = ()
    limit_signal = signal.SIGTERM

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.jobs: list[Job] = []
        self.numbers = iter(range(101, 10**6))
        self.lock = threading.Lock()

    def launch(self, job: Job) -> Task:
        """Starts the job's script."""
        raise NotImplementedError

    def has(self, fault: str) -> bool:
        return (self.directory / fault).exists()

    def keep(self, name: str, text: str) -> Path:
        path = self.directory / name
        path.write_bytes(os.fsencode(text))
        path.chmod(0o755)
        return path

    def find(self, number: str, index: str | None = None) -> list[Job]:
        family = [job for job in self.jobs if str(job.number) == number]
        return [job for job in family if not index or str(job.index) == index]

    def enqueue(self, jobs: Sequence[Job]) -> None:
        self.jobs.extend(jobs)
        for job in jobs:
            job.limit //= 10 if self.has("hurried") else 1
            threading.Thread(target=self.live, args=(job,), daemon=True).start()

    def may_start(self, job: Job) -> bool:
        for must_succeed, others in job.after:
            if any(other.state != "ended" for other in others):
                return False
            if must_succeed and any(other.status != 0 for other in others):
                job.why = "orphaned"
                return False
        running = sum(other.state == "running" for other in self.find(str(job.number)))
        crowded = 0 < job.throttle <= running
        return job.fits and not (job.held or crowded or self.has("paused"))

    def live(self, job: Job) -> None:
        while not job.is_stopped():
            with self.lock:
                if self.may_start(job):
                    job.state = "running"
            if job.state == "running":
                self.run(job)
                if job.why != "requeued":
                    break
                job.why, job.state, job.kill_at = "", "queued", float("inf")
            time.sleep(TICK)
        job.state = "ended"

    def run(self, job: Job) -> None:
        job.log = os.open(job.output, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
        job.started = time.time()
        script = self.launch(job)
        while script.status() is None:
            used = time.time() - job.started
            if job.limit and not job.why and used > job.limit:
                job.stop("time", self.limit_signal)
            if not job.why and self.has("bloated"):
                job.stop("memory")
            if time.time() > job.kill_at:
                job.send(signal.SIGKILL)
            time.sleep(TICK)
        job.send(signal.SIGKILL)
        job.status = script.status()
        os.close(job.log)

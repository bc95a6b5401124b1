"""Batch jobs, and anything else that has an id.

Modules are imported where they are used, so that programs which only use a pool start sooner.
"""

from __future__ import annotations

import os
import sys
import time

from farspan import _native, _support
from farspan._errors import Error, UsageError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator, Mapping
    from typing import Any

    from typing_extensions import Unpack

    from farspan._keys import Command, Path, SubmitKeys


class JobStatus:
    """Where a job or a step stands.

    Attributes:
        id: Its id.
        name: Its name, if it has one.
        state: "queued", "running", "succeeded", "failed", "cancelled" or "unknown".
        status: Its exit status, or None until it has ended.
        reason: Why it is waiting or unknown, or has failed.
        hosts: Its nodes, such as "node[1-4]".
        steps: A job's steps, or an array's elements.
    """

    def __init__(self, row: _native._StatusRow) -> None:
        self.id, self.name, self.state, self.status, self.reason, self.hosts, steps = row
        self.steps = [JobStatus(step) for step in steps] if steps else []

    def __repr__(self) -> str:
        return f"<JobStatus {self.id}: {self.state}>"


class Job:
    """A job or a step, from `submit` or `attach`. It goes on without this process."""

    def __init__(self, id: str) -> None:
        self.id = id
        self._job = _native.Job(id)

    def status(self, *, steps: bool = True) -> JobStatus:
        """Where it stands now."""
        return JobStatus(self._job.status(steps))

    def wait(self, timeout: float | None = None, *, check: bool = True) -> JobStatus:
        """Wait for it to end. With `check`, raise Error unless it succeeded.

        After `timeout` seconds this raises TimeoutError, and the job goes on.
        """
        since, until = time.monotonic(), _support.deadline(timeout)
        while self.status(steps=False).status is None:
            now = time.monotonic()
            if now >= until:
                raise TimeoutError(f"gave up waiting for {self.id}")
            # Each look may be a question to a busy scheduler.
            time.sleep(min(0.02 + (now - since) / 8, 15, until - now))
        ended = self.status()
        if check and ended.status:
            raise Error(f"{self.id} {ended.state}: {ended.reason}", ended.status)
        return ended

    def logs(self) -> str:
        """Its output so far."""
        import mmap
        import tempfile

        with tempfile.NamedTemporaryFile() as file:
            self._job.write_logs(file.name)
            if os.fstat(file.fileno()).st_size == 0:
                return ""
            with mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as output:
                return str(output, errors="replace")

    def signal(self, number: int) -> None:
        """Send a signal to each of its ranks."""
        self._job.signal(number)

    def kill(self) -> None:
        """Stop it, and wait until all of it is gone."""
        import threading
        from concurrent.futures import Future

        # On a thread of its own, so that this one can answer Ctrl-C.
        stopped: Future[None] = Future()

        def stop() -> None:
            try:
                self._job.kill()
                stopped.set_result(None)
            except Error as error:
                stopped.set_exception(error)

        threading.Thread(target=stop, daemon=True).start()
        stopped.result()

    def __repr__(self) -> str:
        return f"<Job {self.id}>"


def attach(id: str | int) -> Job:
    """The job or the step with this id, whichever of this user's processes started it."""
    return Job(str(id))


def _flags(keys: Mapping[str, Any]) -> Iterator[str]:
    for key, value in keys.items():
        flag = "--" + key.replace("_args", "_arg").replace("_", "-")
        if value is True:
            yield flag
        elif key == "env":
            yield from (f"{flag}={name}={text}" for name, text in value.items())
        elif isinstance(value, (list, tuple)):
            yield from (f"{flag}={item}" for item in value)
        elif value is not None and value is not False:
            yield f"{flag}={value}"


def submit(
    command: Command = (),
    *,
    script: Path | None = None,
    flow: Path | None = None,
    resume: bool = False,
    keep_going: bool = False,
    directory: Path | None = None,
    **request: Unpack[SubmitKeys],
) -> Job:
    """Queue a batch job. `request` takes the flags of `farspan submit`.

    The job runs one of three things:

    - `command`, as its ranks.
    - `script`, once, with `command` as its arguments. A `Pool` in it joins the job's.
    - `flow`, a TOML file, with `resume`, `keep_going` and `directory`.
    """
    import subprocess

    own = {"script": script, "resume": resume, "keep_going": keep_going, "directory": directory}
    words = [command] if isinstance(command, (str, os.PathLike)) else list(command)
    # The job reads this command line again when it starts, so the program checks it now.
    arguments = ["submit"] if flow is None else ["flow", "--submit"]
    arguments += [*_flags({**request, **own}), "--", *([] if flow is None else [os.fspath(flow)])]
    arguments += [str(word) for word in words]
    done = subprocess.run(
        [_support.executable(), *arguments],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        errors="replace",
        check=False,
    )
    if done.returncode != 0:
        message = done.stderr.split("\nUsage:")[0].strip().removeprefix("farspan: ")
        raise (UsageError if done.returncode == 2 else Error)(message, done.returncode)
    sys.stderr.write(done.stderr)
    return Job(done.stdout.strip())

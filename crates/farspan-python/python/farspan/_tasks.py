"""Handles to what has been started in a pool, and their results."""

from __future__ import annotations

from farspan import _support
from farspan._errors import Error, TaskError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from pathlib import Path

    from farspan._native import Engine, _Row, _ShardRow


class Result:
    """How a step, a member or a service ended.

    Attributes:
        name: Its name; for a member, such as "sim/temp=1.5".
        member: Its number in its ensemble.
        parameters: A member's parameters, as the text that it was given.
        state: "succeeded", "skipped" (an earlier run finished it), "failed" or "cancelled".
        status: Its exit status, as a shell gives it.
        reason: Why it did not succeed, with the end of its log; otherwise empty.
        attempts: How many times it was started.
        seconds: How long its last attempt ran.
    """

    def __init__(self, row: _Row) -> None:
        self.name, self.member, parameters, self.state, self.status, self.reason = row[:6]
        self._directory, self._log, self.attempts, self.seconds = row[6:]
        self.parameters = dict(parameters)

    @property
    def ok(self) -> bool:
        """Whether it succeeded, in this run or an earlier one."""
        return self.status == 0

    @property
    def directory(self) -> Path:
        """Its own directory."""
        return _support.path(self._directory)

    @property
    def log(self) -> Path:
        """The file with the output of the rank that failed, or else of rank 0."""
        return _support.path(self._log)

    def __repr__(self) -> str:
        return f"<Result {self.name}: {self.state}, status {self.status}>"


class Shard:
    """One rank of a service.

    Attributes:
        host: The name of its node.
        address: Where other nodes reach that.
        pid: Its process id there.
        ports: Its ports, by name.
        addr: "ADDRESS:PORT" for its first port, if it has one.
    """

    def __init__(self, row: _ShardRow) -> None:
        self.host, self.address, self.pid, ports, self.addr = row
        self.ports = dict(ports)

    def __repr__(self) -> str:
        return f"<Shard on {self.host}: {self.ports}>"


class Task:
    """What steps, ensembles and services have in common.

    A wait that reaches its `timeout`, in seconds, raises TimeoutError and stops nothing.
    """

    def __init__(self, engine: Engine, name: str, position: int, members: int) -> None:
        self.name = name
        self._engine, self._position, self._members = engine, position, members

    @property
    def directory(self) -> Path:
        """Its directory, which holds those of its members or shards."""
        return _support.path(self._engine.directory) / self.name

    def done(self) -> bool:
        """Whether all of it has ended."""
        return self._engine.reports(self._position, self._members - 1, 1, 0) is not None

    def _results(self, seen: int, wanted: int, until: float) -> list[Result]:
        def attempt(turn: float) -> list[_Row] | None:
            return self._engine.reports(self._position, seen, wanted, turn)

        return [Result(row) for row in _support.wait(attempt, until, self.name)]

    def _wait(self, timeout: float | None, check: bool) -> list[Result]:
        results = self._results(0, self._members, _support.deadline(timeout))
        failures = [result for result in results if not result.ok]
        if check and failures:
            raise TaskError(failures)
        return results

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"


class Step(Task):
    """A step that was started with `Pool.start`."""

    def wait(self, timeout: float | None = None, *, check: bool = True) -> Result:
        """Wait for it to end. With `check`, raise TaskError unless it succeeded."""
        return self._wait(timeout, check)[0]

    def cancel(self) -> None:
        """Stop it and every process that it has started, without waiting."""
        self._engine.stop(self._position)


class Ensemble(Task):
    """An ensemble that was started with `Pool.ensemble`. Its length is its number of members."""

    def __len__(self) -> int:
        return self._members

    def as_completed(self, timeout: float | None = None) -> Iterator[Result]:
        """Yield each member's result as it ends, whether or not it succeeded."""
        seen, until = 0, _support.deadline(timeout)
        while seen < self._members:
            results = self._results(seen, 1, until)
            seen += len(results)
            yield from results

    def wait(self, timeout: float | None = None, *, check: bool = True) -> list[Result]:
        """Wait for every member, and give their results in the members' order.

        With `check`, raise TaskError unless all succeeded.
        """
        return sorted(self._wait(timeout, check), key=lambda result: result.member)

    def cancel(self) -> None:
        """Stop the members that are running and start no more, without waiting."""
        self._engine.stop(self._position)


class Service(Task):
    """A service that was started with `Pool.service`."""

    def ready(self, timeout: float | None = None) -> list[Shard]:
        """Wait until it is ready, and give its shards. Raise TaskError if it has failed."""

        def attempt(turn: float) -> list[_ShardRow] | None:
            return self._engine.shards(self._position, turn)

        rows = _support.wait(attempt, _support.deadline(timeout), self.name)
        if not rows:
            self.wait()
            raise Error(f"service {self.name} has been stopped")
        return [Shard(row) for row in rows]

    @property
    def addrs(self) -> list[str]:
        """Each shard's "ADDRESS:PORT", once the service is ready."""
        return [shard.addr for shard in self.ready() if shard.addr]

    def wait(self, timeout: float | None = None, *, check: bool = True) -> Result:
        """Wait for it to be stopped or to fail. With `check`, a failure raises TaskError."""
        return self._wait(timeout, check)[0]

    def stop(self, timeout: float | None = None, *, check: bool = True) -> Result:
        """Stop it after the last task that needs it, and wait for that."""
        self._engine.stop(self._position)
        return self.wait(timeout, check=check)

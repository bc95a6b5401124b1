"""A pool of nodes, and starting things in it."""

from __future__ import annotations

import os
import sys
import time

from farspan import _native, _support
from farspan._errors import UsageError
from farspan._tasks import Ensemble, Result, Service, Step, Task

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping
    from pathlib import Path

    from typing_extensions import Self, Unpack

    from farspan._keys import Command, EnsembleKeys, PoolKeys, ServiceKeys, StepKeys


class Pool:
    """Nodes with Farspan's agents on them, for use in a `with` block.

    Inside `farspan pool` it joins that pool, and inside an allocation it uses those nodes.
    Otherwise it asks the scheduler for nodes and waits for them or, with no scheduler, uses this
    machine. `request` takes the flags of `farspan pool`: `nodes`, `ranks_per_node`, `time`...

    Leaving the block waits for every step and member, stops the services, and gives the nodes
    back. Leaving it by an exception, Ctrl-C included, stops everything at once.

    Args:
        directory: Where tasks get their directories. Default: a new one in ./farspan.run.
        resume: Skip what an earlier pool in `directory` finished, unless it has changed.

    Attributes:
        id: The id that `farspan status` and `attach` know it by.
        hosts: The names of its nodes.
        cpus: How many CPUs they have for it in all.
    """

    def __init__(
        self,
        *,
        directory: str | os.PathLike[str] | None = None,
        resume: bool = False,
        **request: Unpack[PoolKeys],
    ) -> None:
        if directory is None:
            if resume:
                raise UsageError("resume needs the directory of the run to go on with")
            unique = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}"
            directory = os.path.join("farspan.run", unique)
        command = [os.fsencode(word).decode(errors="replace") for word in sys.argv]
        self._engine = _native.Engine(request, _support.executable(), command, directory, resume)
        self._unnamed = iter(range(sys.maxsize))
        self._ready()

    def _ready(self) -> None:
        def attempt(turn: float) -> tuple[str, list[str], int] | None:
            self._remark()
            return self._engine.ready(turn)

        try:
            self.id, self.hosts, self.cpus = _support.wait(attempt, float("inf"), "nodes")
        except BaseException as error:
            self._abandon(error)
            raise

    def _remark(self) -> None:
        for remark in self._engine.remarks():
            print(f"farspan: {remark}", file=sys.stderr)

    @property
    def directory(self) -> Path:
        """Where tasks get their directories."""
        return _support.path(self._engine.directory)

    @property
    def secret(self) -> str:
        """What `{secret}` stands for."""
        return self._engine.secret

    def _add(
        self, kind: str, name: str, command: Command, keys: Mapping[str, object]
    ) -> tuple[int, int]:
        keys = {**keys, "command": command}
        for key in ("needs", "after"):
            given = keys.get(key) or ()
            others = given if hasattr(given, "__iter__") and not isinstance(given, str) else [given]
            keys[key] = [other.name if isinstance(other, Task) else other for other in others]
        added = self._engine.add(kind, name, keys)
        self._remark()
        return added

    def start(self, command: Command, *, name: str | None = None, **keys: Unpack[StepKeys]) -> Step:
        """Start a step, with the keys of a `[step.NAME]` table, and return at once.

        It runs in a directory of its own, unless `chdir` names another. Steps without a `name`
        are step-0, step-1 and so on.
        """
        name = f"step-{next(self._unnamed)}" if name is None else name
        return Step(self._engine, name, *self._add("step", name, command, keys))

    def run(
        self,
        command: Command,
        *,
        name: str | None = None,
        check: bool = True,
        **keys: Unpack[StepKeys],
    ) -> Result:
        """Start a step and wait for it. With `check`, raise TaskError unless it succeeded."""
        step = self.start(command, name=name, **keys)
        try:
            return step.wait(check=check)
        except KeyboardInterrupt:
            # The caller has no handle to stop it with.
            step.cancel()
            raise

    def ensemble(self, name: str, command: Command, **keys: Unpack[EnsembleKeys]) -> Ensemble:
        """Start an ensemble, with the keys of an `[ensemble.NAME]` table, and return at once."""
        return Ensemble(self._engine, name, *self._add("ensemble", name, command, keys))

    def service(self, name: str, command: Command, **keys: Unpack[ServiceKeys]) -> Service:
        """Start a service, with the keys of a `[service.NAME]` table, and return at once.

        Tasks that name it in `needs` start once it is ready. It runs until `Service.stop`, or
        until the pool closes.
        """
        return Service(self._engine, name, *self._add("service", name, command, keys))

    def close(self) -> None:
        """Wait for every step and member, stop the services, and give the nodes back."""
        self._engine.seal()
        try:
            self._finish()
        except BaseException as error:
            self._abandon(error)
            raise

    def _finish(self) -> None:
        _support.wait(self._engine.finish, float("inf"), "the pool")
        self._remark()

    def _abandon(self, error: BaseException) -> None:
        reason = f"stopped by {type(error).__name__}"
        self._engine.interrupt(reason, at_once=False)
        try:
            self._finish()
        except KeyboardInterrupt:
            self._engine.interrupt(reason, at_once=True)
            self._finish()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            self.close()
        else:
            self._abandon(error)

"""Exceptions, each with Farspan's explanation as its message."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from farspan._tasks import Result


class Error(Exception):
    """Something failed. `status` is what the farspan command would exit with."""

    def __init__(self, message: str, status: int = 125) -> None:
        super().__init__(message)
        self.status = status


class UsageError(Error, ValueError):
    """What was asked for is wrong or impossible, and nothing was started."""

    def __init__(self, message: str, status: int = 2) -> None:
        super().__init__(message, status)


class TaskError(Error):
    """A service, a step or members did not succeed.

    `results` has each that did not, and `result` is the first of those to end.
    """

    def __init__(self, results: list[Result]) -> None:
        self.results = results
        self.result = first = results[0]
        others = f" (and {len(results) - 1} more)" if len(results) > 1 else ""
        super().__init__(f"{first.name} {first.state}{others}: {first.reason}", first.status)

    def __reduce__(self) -> tuple[type[TaskError], tuple[list[Result]]]:
        return type(self), (self.results,)

"""Waiting, and finding the farspan program."""

from __future__ import annotations

import os
import sys
import time

from farspan._errors import Error

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from pathlib import Path
    from typing import TypeVar

    T = TypeVar("T")

# How long Ctrl-C may go unanswered.
TURN = 0.05


def deadline(timeout: float | None) -> float:
    """The time at which a wait that starts now gives up."""
    return float("inf") if timeout is None else time.monotonic() + timeout


def wait(attempt: Callable[[float], T | None], until: float, what: str) -> T:
    """Call `attempt`, with how long it may block, until it gives something."""
    while True:
        left = until - time.monotonic()
        found = attempt(min(max(left, 0), TURN))
        if found is not None:
            return found
        if left <= 0:
            raise TimeoutError(f"gave up waiting for {what}")


def path(text: str) -> Path:
    """Import pathlib only when needed, since that takes longer than starting a pool."""
    from pathlib import Path

    return Path(text)


def executable() -> str:
    """The program that was installed with this package; another version would not do."""
    site = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    prefix = os.path.dirname(os.path.dirname(os.path.dirname(site)))
    # These are for `pip install --target`, a usual install, and an editable one.
    places = [os.path.join(base, "bin", "farspan") for base in (site, prefix, sys.prefix)]
    for place in places:
        if os.access(place, os.X_OK):
            return place
    raise Error(f"the farspan program is not at {places[1]}; install the package again with pip")

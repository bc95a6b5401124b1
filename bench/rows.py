"""A figure beside a peer's."""

from dataclasses import dataclass

# What a physical limit is, and its value.
Limit = tuple[str, float]


@dataclass(frozen=True)
class Row:
    """One figure beside a peer's. `ratio` is how many times better Farspan's is."""

    name: str
    ours: float
    peer: str
    theirs: float
    unit: str
    target: float | None
    limit: Limit | None = None

    @property
    def ratio(self) -> float:
        """Rates, whose units end in `/s`, are better when higher; everything else when lower."""
        return self.ours / self.theirs if self.unit.endswith("/s") else self.theirs / self.ours

    @property
    def missed(self) -> bool:
        """Whether it has a target and falls short of it."""
        return self.target is not None and self.ratio < self.target

    def __str__(self) -> str:
        verdict = (
            "" if self.target is None else f"{self.target:6.2f}x {'MISS' if self.missed else 'ok'}"
        )
        figures = f"{self.ours:10.4g} {self.theirs:10.4g} {self.unit:<6}"
        limit = "" if self.limit is None else " ({}: {:.4g})".format(*self.limit)
        return f"{self.name:<42}{figures} {self.peer:<20}{self.ratio:8.2f}x {verdict}{limit}"

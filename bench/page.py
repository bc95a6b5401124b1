"""The comparison page: a section for each suite, with its method and its figures."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path

from rows import Row

OPENING = """\
# Speed

```sh
bench/peers/run setup              # once: newer MPIs, libfabric 2.6, Lamellar
bench/compare --page --repeat 3    # writes this page; name suites to redo only their sections
```

A ratio is how many times better Farspan is than the best peer in the same run. Each row is the run
with the median ratio, and the range covers all runs. **Bold** ratios miss their target or, where
there is none, lose. A limit is the same work with nothing in its way.

All figures come from one machine, with TCP over loopback and nodes made of namespaces. They say
nothing of a wire or of RDMA hardware. Times on a shared virtual machine move by up to 2x between
runs, so read the ratios. [Scale](scale.md) has the figures for large jobs.
"""


def machine() -> str:
    """This machine, in a few words."""
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{len(os.sched_getaffinity(0))} CPUs of {model[1] if model else 'an unknown model'}"


def number(value: float) -> str:
    """Three significant digits, without an exponent."""
    rounded = float(f"{value:.3g}")
    return f"{rounded:,.0f}" if rounded >= 100 else f"{rounded:.8f}".rstrip("0").rstrip(".")


def line(repeats: Sequence[Row]) -> str:
    """The table row for one figure's runs, which are sorted by ratio."""
    row = repeats[(len(repeats) - 1) // 2]
    ratio = number(row.ratio)
    cells = [
        row.name,
        f"{number(row.ours)} {row.unit}",
        f"{row.peer}: {number(row.theirs)}",
        f"**{ratio}**" if row.ratio < (row.target or 1) else ratio,
        f"{number(repeats[0].ratio)} to {number(repeats[-1].ratio)}" if len(repeats) > 1 else "",
        "" if row.target is None else number(row.target),
        "" if row.limit is None else f"{row.limit[0]}: {number(row.limit[1])}",
    ]
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def update(page: Path, suite: str, method: str, figures: Sequence[Sequence[Row]]) -> None:
    """Writes a suite's section, and keeps the others."""
    parts = re.split(r"^## (.*)\n", page.read_text() if page.exists() else "", flags=re.MULTILINE)
    sections = dict(zip(parts[1::2], parts[2::2], strict=True))
    runs = max(map(len, figures))
    table = ["| | Farspan | Peer | Ratio | Range | Target | Limit |", "|---" * 7 + "|"]
    table += map(line, figures)
    where = f"{'One run' if runs == 1 else f'{runs} runs'} on {machine()}."
    sections[suite] = "\n\n".join([method, where, "\n".join(table)])
    body = "".join(f"\n## {name}\n\n{text.strip()}\n" for name, text in sorted(sections.items()))
    page.write_text(OPENING + body)

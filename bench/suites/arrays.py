"""Histogram and gather, per element and aggregated, over table sizes, skew and numbers of locales.

`farspan bench` against `bench/peers/bench.c`, in millions of elements a second for all locales together.
`8x512` is 8 locales with 512 MiB of table each. A skewed stream sends half of its indices to 4,096 slots
on locale 0. `histo` and `gather` make one call for each element and fence every 1,024. In the `_agg`
forms Farspan's loop is as simple, and the MPI program sorts 65,536 indices by owner and swaps them. The
limit is the same accesses to each locale's own table, with no communication; where the table is far larger
than the caches, the target is to come within 15% of it. Eight locales take turns on the CPUs, and are timed
by the slowest clock. The cases of 512 MiB take minutes, and are run only once.
"""

from itertools import product

from harness import TRANSPORTS, Bench

# The least ratios wanted on each transport.
TARGETS = {
    "shm": {"histo": 4, "gather": 4, "histo_agg": 1.5, "gather_agg": 1.5},
    "tcp": {"histo": 5, "gather": 30, "histo_agg": 1.5, "gather_agg": 1.5},
}
# Where a table is far larger than the caches, the same work with no communication is the limit.
LIMITS = {"histo_agg": "local_adds", "gather_agg": "local_loads"}


def run(bench: Bench) -> None:
    """Each case is a part, named like `tcp 8x512 skewed`: 8 locales with 512 MiB each."""
    for transport, locales, mib, skew in product(TARGETS, (2, 8), (8, 512), ("uniform", "skewed")):
        case, targets = f"{transport} {locales}x{mib} {skew}", TARGETS[transport]
        if not bench.wants(case) or (mib == 512 and any(case in row.name for row in bench.rows)):
            continue
        arguments = [
            "-n",
            str(locales),
            "--table-mib",
            str(mib),
            *(["--skewed"] if skew == "skewed" else []),
        ]
        ours = bench.ours([*targets, *LIMITS.values()], *arguments, env=TRANSPORTS[transport])
        work = {
            "PEERS_RANKS": str(locales),
            "PEERS_TABLE_MIB": str(mib),
            "PEERS_SKEWED": str(int(skew == "skewed")),
        }
        # MPICH spins, so it is no rival with more ranks than cores; the kit's OpenSHMEM takes only two.
        libraries = (
            "ompi."
            if locales > 2
            else "ompi.|mpich5|oshmem4"
            if transport == "shm"
            else "ompi.|mpich5"
        )
        peers = bench.peers(
            libraries, transport + "(-ofi)?", list(targets), {**work, "PEERS_TIMEOUT": "120"}
        )
        for metric, target in targets.items():
            limit = ("no communication", ours[LIMITS[metric]]) if metric in LIMITS else None
            # There the limit sets the target.
            wanted = None if limit and mib == 512 else target
            bench.against_best(f"{metric}, {case}", ours[metric], peers, metric, wanted, limit)
        if mib == 512:
            for metric, alone in LIMITS.items():
                name = f"{metric}, {case}, limit"
                bench.row(name, ours[metric], "no communication", ours[alone], "Mop/s", 0.85)
        if case == "shm 2x8 uniform":
            lamellar = bench.peers("lamellar", "shm", list(targets))
            for metric in ("histo_agg", "gather_agg"):
                bench.against_best(
                    f"{metric}, {case}, Lamellar", ours[metric], lamellar, metric, 10
                )

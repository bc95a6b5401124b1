"""The transpose, stencil and sort examples, and the collectives of 8 locales, against MPI in C.

`crates/farspan/examples` against `bench/peers/kernels.c`: a transpose of order 2,000, a Jacobi step on
2,000 by 2,000 points, and a sort of 4 million keys. The C sort is a radix sort that leaves unequal shares;
Farspan's compares, and restores the layout. The number is that of the locales.
"""

from itertools import product

from harness import TRANSPORTS, Bench, isolated

KERNELS = ["transpose", "jacobi", "sort"]
COLLECTIVES = ["barrier", "allreduce"]


def run(bench: Bench) -> None:
    """Each case is a part, named like `tcp 8`."""
    bench.build("--package", "farspan", "--examples")
    for transport, locales in product(("shm", "tcp"), ("2", "8")):
        case = f"{transport} {locales}"
        if not bench.wants(case):
            continue
        env = TRANSPORTS[transport]
        # MPICH spins, so it is no rival with more ranks than cores.
        libraries, work = "ompi.|mpich5" if locales == "2" else "ompi.", {"PEERS_RANKS": locales}
        peers = bench.peers(
            libraries, transport + "(-ofi)?", KERNELS, {**work, "PEERS_PROGRAM": "kernels"}
        )
        for kernel in KERNELS:
            command = isolated(
                [bench.farspan, "run", "-n", locales, bench.release / "examples" / kernel]
            )
            bench.against_best(
                f"{kernel}, {case}", float(bench.output(command, env).split()[1]), peers, kernel, 1
            )
        if locales == "8":
            peers = bench.peers(libraries, transport, COLLECTIVES, work)
            for metric, figure in bench.ours(COLLECTIVES, "-n", locales, env=env).items():
                bench.against_best(f"{metric}, {case}", figure, peers, metric, 1)

"""Starting MPI programs, beside each MPI's own mpirun.

The program starts MPI, sums the ranks and finalises, with Debian's Open MPI and MPICH. Times are
medians from hyperfine, with the commands taking turns. Most of each is the library's own start-up.
"""

from harness import ROOT, Bench, Command, isolated
from slurm import allocation, medians, quoted

SOURCE = ROOT / "crates/farspan-cli/tests/mpi/world.c"
# Each MPI's launcher, and its flags for one rank on each node.
PEERS = {
    "openmpi": ("mpirun.openmpi --allow-run-as-root --oversubscribe", "--map-by node"),
    "mpich": ("mpiexec.mpich", "-ppn 1"),
}


def run(bench: Bench) -> None:
    """A program that starts MPI, sums the ranks and finalises."""
    for mpi in PEERS:
        bench.output([f"mpicc.{mpi}", SOURCE, "-o", bench.scratch / mpi])
    if bench.wants("local"):
        compare(bench, isolated([]), "2 ranks", spread=False, runs=31)
    if bench.wants("slurm"):
        with allocation(bench) as job:
            compare(bench, job, "4 nodes", spread=True, runs=11)


def compare(bench: Bench, inside: Command, place: str, spread: bool, runs: int) -> None:
    """Times each MPI's program under Farspan and under its own launcher."""
    for mpi, (launcher, one_per_node) in PEERS.items():
        program = f"-n {4 if spread else 2} {quoted(bench.scratch / mpi)}"
        peer = f"{launcher} {one_per_node if spread else ''}"
        commands = [f"{quoted(bench.farspan)} run {program}", f"{peer} {program}"]
        ours, theirs = medians(bench, inside, commands, runs)
        bench.row(f"{mpi} hello, {place}", ours, launcher.split()[0], theirs, "ms", 1)

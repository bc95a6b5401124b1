"""The rest of the Rust and C interfaces, on short and long inputs, against Open MPI.

Two locales, each with 100 or 200,000 words. `crates/farspan/benches/calls.rs` times the Rust calls, and
`bench/peers/calls.c` does the same work in MPI. `bench/peers/shmem_calls.c` is built with `farspan-cc` and
with Open MPI's OpenSHMEM. Each figure is the median of nine samples, and results are checked.
`iput` and `iget` move at most 2,000 words.

The work is not quite equal. Every collective of Farspan's hears from all members, in order to report a
mismatch, where MPI's broadcast, gather and scan let the sender run ahead. The Rust calls return fresh
vectors, and `exchange` encodes each item with serde. So does `call_nested`, whose vector is in a tuple and
not wrapped in `Plain`.
"""

from itertools import product

from harness import HERE, TRANSPORTS, Bench, isolated

SIZES = (100, 200_000)
# These move one word whatever the size.
SCALAR = {"scan", "gather", "split", "compare_swap", "lock"}


def run(bench: Bench) -> None:
    """Each case is a part, named like `Rust tcp 100`."""
    bench.build("--package", "farspan", "--example", "time_calls")
    in_c, source = bench.scratch / "shmem_calls", HERE / "peers/shmem_calls.c"
    bench.output([bench.release / "farspan-cc", "-O3", source, "-o", in_c])
    for language, (transport, env), words in product(("Rust", "C"), TRANSPORTS.items(), SIZES):
        if not bench.wants(f"{language} {transport} {words}"):
            continue
        work = {"PEERS_WORDS": str(words), "PEERS_TIMEOUT": "60"}
        if language == "Rust":
            program = [str(bench.release / "examples/time_calls"), str(words)]
            libraries, routes, work["PEERS_PROGRAM"] = "ompi.", transport, "calls"
        else:
            program = [str(in_c), "farspan", transport]
            libraries, routes, work["PEERS_PROGRAM"] = "oshmem4", f"{transport}.*", "shmem_calls"
        launch = isolated([bench.farspan, "run", "-n", "2", *program])
        lines = bench.output(launch, {**env, **work}).replace(f"farspan {transport} ", "")
        ours = {name: float(figure) for name, figure, *_ in map(str.split, lines.splitlines())}
        names = [name for name in ours if name not in SCALAR or words == SIZES[0]]
        peers = bench.peers(libraries, routes, names, work)
        for name in names:
            size = "" if name in SCALAR else f", {words:,}"
            bench.against_best(
                f"{language} {name}, {transport}{size}", ours[name], peers, name, None
            )

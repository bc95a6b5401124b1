"""Farspan's Python package, put together from the release build without building it again."""

import shutil
import sys

from harness import ROOT, Bench


def interpreter(bench: Bench) -> list[str]:
    """The words that start a Python which can import it."""
    bench.build("--package", "farspan-cli", "--package", "farspan-python")
    package = bench.scratch / "python/farspan"
    if not package.exists():
        shutil.copytree(ROOT / "crates/farspan-python/python/farspan", package)
        (package / "_native.so").symlink_to(bench.release / "libfarspan_python.so")
        (package.parent / "bin").symlink_to(bench.release)
        bench.output([sys.executable, "-m", "compileall", package])
    return ["env", f"PYTHONPATH={package.parent}", sys.executable]

"""Maturin's build backend, with the farspan program added to the wheel.

Maturin builds either a module or a program. The package needs both, since agents are the program.
"""

from __future__ import annotations

import json
import os
import shutil
import subprocess
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import maturin  # type: ignore[import-untyped]

SCRIPTS = Path("target/wheel-data/scripts")

Hook = Callable[..., str]

os.environ["MATURIN_NO_MISSING_BUILD_BACKEND_WARNING"] = "1"


def _add_program(config_settings: Mapping[str, Any] | None) -> None:
    arguments = maturin.get_maturin_pep517_args(config_settings)
    profile = arguments[arguments.index("--profile") + 1] if "--profile" in arguments else "release"
    build = ["cargo", "build", "--package", "farspan-cli", "--bin", "farspan"]
    build += ["--profile", profile, "--message-format", "json-render-diagnostics"]
    if shutil.which("cargo") is None:
        raise SystemExit("building farspan needs cargo; install Rust, for instance with rustup")
    output = subprocess.run(build, check=True, stdout=subprocess.PIPE, text=True).stdout
    programs = [json.loads(line).get("executable") for line in output.splitlines()]
    shutil.copy([program for program in programs if program][-1], SCRIPTS)


def _with_program(hook: Hook) -> Hook:
    def build(
        wheel_directory: str,
        config_settings: Mapping[str, Any] | None = None,
        metadata_directory: str | None = None,
    ) -> str:
        SCRIPTS.mkdir(parents=True, exist_ok=True)
        _add_program(config_settings)
        return hook(wheel_directory, config_settings, metadata_directory)

    return build


def build_sdist(sdist_directory: str, config_settings: Mapping[str, Any] | None = None) -> str:
    SCRIPTS.mkdir(parents=True, exist_ok=True)
    name: str = maturin.build_sdist(sdist_directory, config_settings)
    return name


build_wheel = _with_program(maturin.build_wheel)
build_editable = _with_program(maturin.build_editable)

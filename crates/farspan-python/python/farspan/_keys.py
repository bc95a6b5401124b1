"""The keys that each call takes, for type checkers. It is never imported at run time."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from typing import Literal, TypedDict, Union

from farspan._tasks import Ensemble, Service, Step

Path = Union[str, PathLike[str]]
Word = Union[str, int, float, PathLike[str]]
Command = Union[Path, Sequence[Word]]


class Shape(TypedDict, total=False):
    nodes: int | None
    ranks: int | None
    ranks_per_node: int | None
    cpus_per_rank: int | None
    gpus_per_rank: int | None
    mem: str | int | None
    mem_per_cpu: str | int | None
    bind: Literal["auto", "none"] | None
    time: str | int | None
    hosts: str | Iterable[str] | None


class PoolKeys(Shape, total=False):
    partition: str | None
    account: str | None
    qos: str | None
    constraint: str | None
    job_name: str | None
    exclusive: bool
    scheduler: str | None
    scheduler_args: Sequence[str]
    starter: str | None
    starter_args: Sequence[str]
    queue_timeout: str | int | None


class SubmitKeys(PoolKeys, total=False):
    env: Mapping[str, Word]
    chdir: Path
    output: Path
    signal: str
    mpi: Literal["auto", "builtin", "direct"]
    array: str
    after_ok: Sequence[str]
    after_any: Sequence[str]
    requeue_on: Sequence[int]
    max_requeues: int


class TaskKeys(Shape, total=False):
    needs: Service | str | Iterable[Service | str]
    after: Step | Ensemble | str | Iterable[Step | Ensemble | str]
    env: Mapping[str, Word]
    copy: Path | Iterable[Path]
    link: Path | Iterable[Path]
    templates: Path | Iterable[Path]
    tag: str | tuple[str, str]
    ports: Sequence[str]
    overlap: bool
    mpi: Literal["auto", "builtin", "direct"]
    persistent: bool


class Ready(TypedDict, total=False):
    port: str
    log: str
    command: Command
    timeout: str | int


class ServiceKeys(TaskKeys, total=False):
    ready: Ready
    setup: Command
    export: Mapping[str, Word]


class StepKeys(TaskKeys, total=False):
    retries: int
    chdir: Path


class EnsembleKeys(StepKeys, total=False):
    grid: Mapping[str, Iterable[Word]]
    zip: Mapping[str, Iterable[Word]]
    replicas: int

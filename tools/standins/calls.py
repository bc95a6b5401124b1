"""One run of a stand-in command: its streams, its options and its refusal."""

import os
import select
import shlex
import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass

TICK = 0.02

Env = dict[str, str]
Options = dict[str, list[str]]


@dataclass
class Refusal(Exception):
    words: str
    status: int = 255


@dataclass
class Call:
    """One run of a command."""

    connection: socket.socket
    streams: list[int]
    name: str
    args: list[str]
    env: Env
    cwd: str

    def say(self, text: str) -> None:
        os.write(self.streams[1], os.fsencode(text + "\n"))

    def complain(self, text: str) -> None:
        os.write(self.streams[2], os.fsencode(text + "\n"))

    def read(self) -> str:
        with open(self.streams[0], "rb", closefd=False) as stream:
            return os.fsdecode(stream.read())

    def outlives(self, condition: Callable[[], bool]) -> bool:
        """Waits for `condition`, and gives False if the command is killed first."""
        while not condition():
            if select.select([self.connection], [], [], TICK)[0]:
                return False
        return True


def parse(args: Sequence[str], valued: str, bare: str) -> tuple[Options, list[str]]:
    """Splits off the leading options. One that is in neither list is refused."""
    options: Options = {}
    rest = list(args)
    while rest and rest[0].startswith("-"):
        name = rest.pop(0)
        if name == "--":
            break
        if name not in valued.split() + bare.split():
            raise Refusal(f"illegal option -- {name}")
        options.setdefault(name, []).append("" if name in bare.split() else rest.pop(0))
    return options, rest


def last(options: Options, name: str, default: str = "") -> str:
    return options.get(name, [default])[-1]


def directives(script: str, prefix: str) -> list[str]:
    """Reads them wherever they are, which is the worst that a scheduler does."""
    lines = [line for line in script.split("\n") if line.startswith(prefix)]
    return [word for line in lines for word in shlex.split(line)[1:]]

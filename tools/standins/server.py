"""Stands in for PBS, Torque, PALS, LSF or JSM on the test cluster, starting real processes.

    server.py pbs|torque|pals|lsf|csm DIRECTORY

Run it as root on the login node. It fills DIRECTORY with that site's commands, prints "ready",
and serves them until its input closes. These files in DIRECTORY, while they exist, add faults:

    unwell     queries fail
    wrapped    queries are answered in JSON, whatever was asked for
    garbled    a submission succeeds, and its reply has no id
    bloated    running jobs are over their memory
    paused     no job starts
    hurried    a minute of a new job's time limit lasts six seconds

Every call is logged in DIRECTORY/calls.
"""

import json
import os
import socket
import sys
import threading
import traceback
from pathlib import Path

import lsf
import pbs
from batch import Site
from calls import Call, Refusal

FLAVOURS: dict[str, type[Site]] = {
    "pbs": pbs.Pbs,
    "torque": pbs.Torque,
    "pals": pbs.Pals,
    "lsf": lsf.Lsf,
    "csm": lsf.Csm,
}


def serve(site: Site, connection: socket.socket) -> None:
    _, streams, _, _ = socket.recv_fds(connection, 1, 3)
    try:
        with connection.makefile("rb") as lines:
            call = Call(connection, streams, **json.loads(lines.readline()))
        with open(site.directory / "calls", "a") as log:
            print(call.name, *map(ascii, call.args), file=log)
        try:
            status = getattr(site, call.name)(call) or 0
        except Refusal as refusal:
            call.complain(refusal.words)
            status = refusal.status
        connection.sendall(str(status).encode())
    except (BrokenPipeError, ConnectionResetError):
        pass  # The command was killed.
    except Exception:
        os.write(streams[2], traceback.format_exc().encode())
        raise
    finally:
        connection.close()
        for stream in streams:
            os.close(stream)


def accept(site: Site, listener: socket.socket) -> None:
    while True:
        connection, _ = listener.accept()
        threading.Thread(target=serve, args=(site, connection), daemon=True).start()


def main() -> None:
    directory = Path(sys.argv[2])
    site = FLAVOURS[sys.argv[1]](directory)
    program = directory / "command.py"
    program.write_bytes(Path(__file__).with_name("command.py").read_bytes())
    program.chmod(0o755)
    for name in site.commands:
        (directory / name).symlink_to(program.name)
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(str(directory / "socket"))
    (directory / "socket").chmod(0o777)
    listener.listen(64)
    threading.Thread(target=accept, args=(site, listener), daemon=True).start()
    print("ready", flush=True)
    sys.stdin.read()
    for job in site.jobs:
        job.send(9)
    os._exit(0)


if __name__ == "__main__":
    main()

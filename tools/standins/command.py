#!/usr/bin/python3 -IS
"""Every stand-in command: hands its arguments and streams to the server beside the link to it.

It handles no signal, so killing it does to its tasks only what the server then decides.
"""

import json
import os
import socket
import sys


def main() -> int:
    directory, name = os.path.split(sys.argv[0])
    call = {
        "name": name,
        "args": sys.argv[1:],
        "env": dict(os.environ),
        "cwd": os.getcwd(),
    }
    with socket.socket(socket.AF_UNIX) as server:
        server.connect(os.path.join(directory, "socket"))
        socket.send_fds(server, [b"."], [0, 1, 2])
        server.sendall(json.dumps(call).encode() + b"\n")
        return int(server.recv(8) or 255)


if __name__ == "__main__":
    sys.exit(main())

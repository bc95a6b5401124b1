#!/usr/bin/env python3
"""What flow.toml does, from Python. Run it in this directory, perhaps with --resume."""

import sys

import farspan

with farspan.Pool(
    nodes=3, ranks_per_node=4, directory="flow.run", resume="--resume" in sys.argv
) as pool:
    server = ["redis-server", "./redis.conf", "--bind", "{addr}", "--cluster-announce-ip", "{addr}"]
    db = pool.service(
        "db",
        [*server, "--port", "{port.main}", "--cluster-port", "{port.bus}"],
        nodes=3,
        ports=["main", "bus"],
        templates=["redis.conf"],
        setup=["./form-cluster", "{db.addrs}", "{db.ports.bus}"],
        export={"SSDB": "{db.addrs}", "REDISCLI_AUTH": "{secret}"},
        persistent=True,
    )
    print("the database is at", *db.addrs, flush=True)

    sim = pool.ensemble(
        "sim",
        ["./sim", "{temp}", "{trial}"],
        needs=[db],
        ranks=2,
        grid={"temp": [1.0, 1.5, 2.0, 2.5], "trial": [1, 2]},
        templates=["input.txt"],
        retries=1,
    )
    for result in sim.as_completed():
        print(result.name, result.state, flush=True)
    sim.wait()

    check = ["python3", "{root}/analyse.py", "{sim.dir}/members.jsonl"]
    print(pool.run(check, name="analyse", needs=[db], after=[sim]).log.read_text(), end="")

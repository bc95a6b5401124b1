"""Checks that the database has every value that each member was to write."""

import json
import os
import subprocess
import sys

RANKS, STEPS = 2, 5

with open(sys.argv[1], encoding="utf-8") as listing:
    members = [json.loads(line)["parameters"] for line in listing]
expected = {
    f"sim:{m['temp']}:{m['trial']}:{rank}:{step}": (
        f"{m['temp']}*{step + 10 * rank + 100 * int(m['trial'])}"
    )
    for m in members
    for rank in range(RANKS)
    for step in range(STEPS)
}

host, _, port = os.environ["SSDB"].split(",")[0].rpartition(":")
replies = subprocess.run(
    ["redis-cli", "-c", "-h", host, "-p", port],
    input="".join(f"get {key}\n" for key in expected),
    stdout=subprocess.PIPE,
    text=True,
    check=True,
).stdout.splitlines()
values = (line for line in replies if not line.startswith("-> Redirected"))
found = {key: next(values, None) for key in expected}

wrong = [key for key, value in expected.items() if found[key] != value]
if wrong:
    sys.exit(f"{len(wrong)} values are wrong, such as {wrong[0]}: {found[wrong[0]]!r}")
print(f"all {len(expected)} values are right")

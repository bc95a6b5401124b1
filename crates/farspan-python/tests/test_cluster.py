"""The Redis example and batch jobs, on a real Slurm cluster, as an ordinary user."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

import farspan

REPOSITORY = Path(__file__).resolve().parents[3]
PATIENCE = 120

# Until there is a file `go`, half of the example's members wait before they write.
GATED_SIM = """#!/bin/bash
until [[ $1 == 1.* || -e ../../../go ]]; do sleep 0.2; done
exec ../../../real-sim "$@"
"""

BATCH = r"""
import farspan, pathlib
job = farspan.submit(["sh", "-c", "echo $A $FARSPAN_RANK; exit 3"], nodes=2, env={"A": "a b"})
ended = farspan.attach(job.id).wait(check=False)
assert (ended.state, ended.status) == ("failed", 3) and "status 3" in ended.reason, vars(ended)
assert "a b" in job.logs(), job.logs()

pathlib.Path("driver").write_text('''#!/usr/bin/python3
import farspan
with farspan.Pool() as pool:
    print(pool.id, pool.hosts, pool.run("true", nodes=2).state)
''')
pathlib.Path("one.toml").write_text("[step.a]\ncommand = 'hostname'")
jobs = farspan.submit(script="driver", nodes=2), farspan.submit(flow="one.toml")
assert [job.wait().state for job in jobs] == ["succeeded"] * 2
assert jobs[0].logs().startswith(jobs[0].id + " ['node"), jobs[0].logs()

assert [step.state for step in jobs[0].status().steps] == ["succeeded"]

job = farspan.submit("true", scheduler_args=["--hold"])
assert (job.status().state, job.logs()) == ("queued", "")
job.kill()

job = farspan.submit(["sleep", 600])
job.kill()
assert job.status().state == "cancelled"
try:
    farspan.submit("true", ndoes=2)
except farspan.UsageError as error:
    print(error)
"""

# What the manual's examples take the reader to have. A service is ready once it listens.
MANUAL_FILES = {
    "server": '#!/bin/sh\nexec python3 -m http.server "$2"',
    "sim": '#!/bin/sh\necho "sim $*"',
    "python": '#!/bin/sh\nexec python3 "$@"',
    "analyse.py": "import os; print('analysed', len(os.environ['DB'].split(',')))",
    "driver.py": "#!/usr/bin/python3\nimport farspan\nwith farspan.Pool() as pool: pool.run('true')",
    "flow.toml": "[step.a]\ncommand = 'hostname'",
}


@unittest.skipIf("FARSPAN_TEST_UNPRIVILEGED" in os.environ, "it needs root")
class ClusterTest(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        assert os.geteuid() == 0, "this test needs root: run tools/test"
        directory = Path(tempfile.mkdtemp(prefix="farspan-cluster-", dir="/tmp"))
        directory.chmod(0o755)
        cls.tool = REPOSITORY / "tools/cluster"
        cls.env = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "CLUSTER_DIR": str(directory)}
        # Takes the cluster down when its input closes, however the tests end.
        janitor = ["sh", "-c", 'read -r _; "$0" down', cls.tool]
        quiet = {"stdout": subprocess.DEVNULL, "env": cls.env}
        cls.enterClassContext(
            subprocess.Popen(janitor, stdin=subprocess.PIPE, start_new_session=True, **quiet)
        )
        subprocess.run([cls.tool, "up", "4"], check=True, **quiet)
        # The cluster's user may not be able to read the environment that the package is in.
        cls.home = directory / "home/hpc"
        shutil.copytree(Path(farspan.__file__).parent, cls.home / "site/farspan")
        (cls.home / "site/bin").mkdir()
        shutil.copy(Path(sys.prefix) / "bin/farspan", cls.home / "site/bin")

    def setUp(self):
        self.work = self.home / self._testMethodName
        shutil.copytree(REPOSITORY / "examples/redis", self.work)
        shutil.copy(self.work / "sim", self.work / "real-sim")
        (self.work / "sim").write_text(GATED_SIM)
        self.work.chmod(0o777)

    def start(self, script, *arguments):
        user = ["setpriv", "--reuid", "hpc", "--regid", "hpc", "--clear-groups"]
        shell = ["timeout", str(PATIENCE), "bash", "-c", script, "-", *arguments]
        env = {**self.env, "HOME": str(self.home), "PYTHONPATH": str(self.home / "site")}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        command = [self.tool, "exec", *user, *shell]
        return self.enterContext(subprocess.Popen(command, cwd=self.work, env=env, **pipes))

    def finish(self, process, succeeds=True):
        output = process.stdout.read()
        self.assertEqual(process.wait() == 0, succeeds, output)
        return output

    def half_done(self):
        flow, said = self.start("echo $$ > pid; exec python3 flow.py"), ""
        while said.count("succeeded") < 4:
            line = flow.stdout.readline()
            self.assertTrue(line, said)
            said += line
        return flow

    def await_empty_queue(self):
        self.finish(
            self.start("while [[ $(squeue -h; pgrep -x redis-server) ]]; do sleep .2; done")
        )

    def test_the_example_checks_every_value(self):
        (self.work / "go").touch()
        output = self.finish(self.start("python3 flow.py"))
        self.assertEqual(output.count("succeeded"), 8, output)
        self.assertIn("all 80 values are right", output)
        self.await_empty_queue()

    def test_a_killed_shard_fails_the_members_with_its_log(self):
        flow = self.half_done()
        shard = "[[ $(readlink /proc/$pid/cwd) != $PWD/flow.run/db/1 ]]"
        self.finish(
            self.start(f"for pid in $(pgrep -x redis-server); do {shard} || kill -9 $pid; done")
        )
        output = self.finish(flow, succeeds=False)
        self.assertRegex(
            output, r"TaskError: .* \(and 3 more\): service db failed: rank 1 on node2"
        )
        self.assertIn("Cluster state changed: ok", output)
        self.await_empty_queue()

    def test_a_killed_script_is_resumed(self):
        flow = self.half_done()
        self.finish(self.start("kill -9 $(cat pid)"))
        self.finish(flow, succeeds=False)
        self.await_empty_queue()
        (self.work / "go").touch()
        output = self.finish(self.start("python3 flow.py --resume"))
        self.assertEqual((output.count("skipped"), output.count("succeeded")), (4, 4), output)
        self.assertIn("all 80 values are right", output)

    def test_batch_jobs(self):
        self.assertIn("'--nodes'", self.finish(self.start('python3 -c "$1"', BATCH)))

    def test_the_manuals_examples(self):
        for name, text in MANUAL_FILES.items():
            (self.work / name).write_text(text + "\n")
            (self.work / name).chmod(0o755)
        pages = [REPOSITORY / "README.md", *(REPOSITORY / "docs").glob("*.md")]
        manual = "".join(page.read_text() for page in pages)
        pool, batch = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)
        run = 'PATH=$PATH:$PWD python3 -c "$1"'
        output = self.finish(self.start(run, pool))
        self.assertEqual(output.count("} succeeded"), 4, output)
        self.assertIn("analysed 3", output)
        # The example attaches to a job by a number, which here is that of the first one.
        kept = batch.replace("job = farspan.submit", "job = jobs[len(jobs)] = farspan.submit")
        program = "import farspan; jobs = {}\n" + kept.replace('"4711"', "jobs[0].id")
        output = self.finish(self.start(run, program + "[job.wait() for job in jobs.values()]"))
        self.assertIn("succeeded sim input", output)
        self.await_empty_queue()

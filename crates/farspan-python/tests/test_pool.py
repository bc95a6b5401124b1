"""The package on this machine."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
import unittest
from pathlib import Path
from unittest import mock

import farspan

PATIENCE = 80


def gated(name):
    return ["sh", "-c", f"until [ -e {{root}}/{name} ]; do sleep .05; done"]


class PoolTest(unittest.TestCase):
    def setUp(self):
        self.home = Path(self.enterContext(tempfile.TemporaryDirectory()))
        local = {"FARSPAN_SCHEDULER": "local", "FARSPAN_STATE_DIR": str(self.home / "state")}
        self.enterContext(mock.patch.dict(os.environ, local))
        self.addCleanup(os.chdir, os.getcwd())
        os.chdir(self.home)

    def test_a_step_has_a_result_and_a_failure_is_explained(self):
        with farspan.Pool(ranks=2) as pool:
            result = pool.run(["sh", "-c", "echo $A {size} $PWD"], ranks=2, env={"A": 1.5})
            self.assertEqual((result.state, result.status, result.reason), ("succeeded", 0, ""))
            self.assertEqual(result.log.read_text(), f"1.5 2 {result.directory}\n")
            self.assertEqual(pool.run("pwd", chdir=Path()).log.read_text(), f"{self.home}\n")

            with self.assertRaisesRegex(farspan.TaskError, r"(?s)status 3.*\| oh no") as caught:
                pool.run(["sh", "-c", "echo oh no; exit 3"])
            copy = pickle.loads(pickle.dumps(caught.exception))
            self.assertEqual((copy.status, copy.result.state), (3, "failed"))
            self.assertEqual(pool.run("absent-program", check=False).status, 127)
        self.assertEqual(len(farspan.attach(pool.id).status().steps), 4)

    def test_a_sites_starter_is_only_for_its_scheduler(self):
        with (
            mock.patch.dict(os.environ, {"FARSPAN_STARTER": "pbsdsh"}),
            farspan.Pool(scheduler="local") as pool,
        ):
            self.assertTrue(pool.run("true").ok)

    def test_mistakes_raise_and_leave_the_pool_usable(self):
        with self.assertRaisesRegex(farspan.UsageError, 'did you mean "nodes"'):
            farspan.Pool(ndoes=2)
        with farspan.Pool() as pool:
            endless = []
            endless.append(endless)
            for keys, phrase in [
                ({"rnaks": 2}, 'did you mean "ranks"'),
                ({"ranks": 100_000}, "needs 100000 CPUs"),
                ({"after": "nothing"}, "nothing is named"),
                ({"env": {"A": "{b}"}}, "not a parameter"),
                ({"env": {"A": None}}, "A has a NoneType"),
                ({"copy": endless}, "nested too deeply"),
                ({"copy": "absent"}, "absent is not there"),
            ]:
                with self.assertRaisesRegex(farspan.UsageError, phrase):
                    pool.start("true", name="same", **keys)
            pool.run("true", name="same")
        with self.assertRaisesRegex(farspan.UsageError, "closed"):
            pool.run("true")

    def test_members_come_as_they_complete(self):
        with farspan.Pool(ranks=3) as pool:
            sweep = pool.ensemble("sim", gated("go-{n}"), grid={"n": range(3)})
            results = sweep.as_completed(timeout=PATIENCE)
            for n in (2, 0, 1):
                self.assertFalse(sweep.done())
                (self.home / f"go-{n}").touch()
                self.assertEqual(next(results).parameters, {"n": str(n)})
            self.assertEqual([result.member for result in sweep.wait()], [0, 1, 2])
            self.assertTrue(sweep.done() and len(sweep) == 3)

    def test_a_timeout_stops_nothing_and_cancel_does(self):
        with farspan.Pool(ranks=2) as pool:
            step, other = pool.start(gated("go")), pool.start(["sleep", 600])
            later = pool.start("true", after=other)
            self.assertRaises(TimeoutError, step.wait, 0.1)
            other.cancel()
            self.assertEqual(other.wait(check=False).state, "cancelled")
            self.assertIn("step-1 did not succeed", later.wait(check=False).reason)
            (self.home / "go").touch()
        self.assertTrue(step.done() and step.wait().ok)

    def test_an_overlapping_step_does_not_wait_behind_an_ensemble(self):
        with farspan.Pool() as pool:
            sweep = pool.ensemble("sim", ["sleep", 600], replicas=5000)
            self.assertTrue(pool.start("true", overlap=True).wait(PATIENCE).ok)
            sweep.cancel()
            self.assertEqual({result.state for result in sweep.as_completed()}, {"cancelled"})

    def test_a_wait_lets_other_threads_run(self):
        def release():
            # Each sleep gives up the GIL. Were a wait to hold it, these would take 500 s.
            for _ in range(10_000):
                time.sleep(1e-6)
            (self.home / "go").touch()

        with farspan.Pool() as pool:
            step = pool.start(gated("go"))
            threading.Thread(target=release, daemon=True).start()
            self.assertTrue(step.wait(PATIENCE).ok)

    def test_ctrl_c_ends_a_wait_and_its_steps(self):
        script = (
            "import farspan, signal\n"
            "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
            "with farspan.Pool(ranks=2) as pool:\n"
            "    print(pool.service('db', ['sleep', 600]).ready()[0].pid, flush=True)\n"
            "    pool.run(['sleep', 600], needs='db')\n"
        )
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        with subprocess.Popen([sys.executable, "-c", script], **pipes) as child:
            shard = int(child.stdout.readline())
            child.send_signal(signal.SIGINT)
            self.assertIn("KeyboardInterrupt", child.communicate(timeout=PATIENCE)[1])
        self.assertFalse(Path(f"/proc/{shard}").exists())

    def test_a_service_can_be_used_and_stopped(self):
        with farspan.Pool(ranks=3) as pool:
            server = ["redis-server", "--bind", "{addr}", "--port", "{port.main}"]
            db = pool.service("db", server, ranks=2, ports=["main"])
            self.assertEqual(len(set(db.addrs)), 2)
            ping = pool.start(["redis-cli", "-p", "{db.port}", "ping"], needs=db)
            self.assertTrue(db.stop().ok)
            self.assertEqual(ping.wait(0).log.read_text(), "PONG\n")
            self.assertIn("db is not running", pool.run("true", needs=db, check=False).reason)

            broken = pool.service("broken", [*server, "--nonsense"], ports=["main"])
            self.assertRaisesRegex(farspan.TaskError, "Bad directive", broken.ready)

    def test_resume_runs_what_follows_a_change(self):
        def states(middle):
            with farspan.Pool(directory="out", resume=True) as pool:
                return [pool.run(["echo", word]).state for word in ("a", middle, "c")]

        self.assertEqual(states("b"), ["succeeded"] * 3)
        self.assertEqual(states("b"), ["skipped"] * 3)
        self.assertEqual(states("B"), ["skipped", "succeeded", "succeeded"])

    def test_it_joins_the_pool_of_the_installed_command(self):
        script = (
            "import farspan, os\n"
            "with farspan.Pool() as pool:\n"
            "    pool.run('true')\n"
            "    assert pool.id == os.environ['FARSPAN_POOL']\n"
        )
        command = [Path(sys.prefix) / "bin/farspan", "pool", "--", sys.executable, "-c", script]
        subprocess.run(command, check=True, timeout=PATIENCE)

    def test_a_forked_child_leaves_the_pool_alone(self):
        script = (
            "import farspan, os, sys\n"
            "pool = farspan.Pool()\n"
            "if os.fork() == 0:\n"
            "    del pool\n"
            "    sys.exit()\n"
            "os.wait()\n"
            "pool.run('true')\n"
        )
        subprocess.run([sys.executable, "-c", script], check=True, timeout=PATIENCE)

"""OpenPBS as it was seen to behave; Torque and Cray PALS as they are documented."""

import json
import os
import re
import signal
import time
from pathlib import Path

from batch import CPUS, NODES, USER, Chunk, Job, Site, Task, elements, ended, place, worst
from calls import Call, Env, Options, Refusal, directives, last, parse


def mebibytes(text: str) -> int:
    size = re.fullmatch(r"(\d+)([mg])b", text)
    if not size:
        raise Refusal("qsub: Illegal attribute or resource value", 166)
    return int(size[1]) * (1024 if size[2] == "g" else 1)


def clock(seconds: float) -> str:
    return time.strftime("%H:%M:%S", time.gmtime(seconds))


def settings(words: list[str]) -> Env:
    pairs = [item.partition("=") for word in words for item in word.split(",")]
    return {name: value for name, _, value in pairs}


class Pbs(Site):
    commands: tuple[str, ...] = (
        "qsub",
        "qstat",
        "qdel",
        "qsig",
        "qrerun",
        "qalter",
        "pbsnodes",
        "pbsdsh",
        "pbs_tmrsh",
    )
    qsub_options = ("-l -q -A -N -r -W -j -o -v -J", "-h -f")
    final, out_of_time, out_of_memory, status_key = "F", -29, -27, "Exit_status"

    def __init__(self, directory: Path) -> None:
        super().__init__(directory)
        self.keep("pbs.conf", f"PBS_EXEC={directory.parent}\n")

    def chunks(self, resources: Env) -> tuple[list[Chunk], bool]:
        chunks = []
        for part in resources.pop("select", "1").split("+"):
            count, *items = part.split(":")
            asked = settings(items)
            for unknown in set(asked) - {"ncpus", "mpiprocs", "mem"}:
                raise Refusal(f"qsub: Unknown resource: {unknown}", 187)
            cpus, ranks = int(asked.get("ncpus", 1)), int(asked.get("mpiprocs", 1))
            memory = mebibytes(asked.get("mem", "0mb"))
            chunks += [Chunk(cpus, ranks, memory) for _ in range(int(count))]
        return chunks, "scatter" in resources.pop("place", "")

    def indices(self, options: Options) -> tuple[list[int], int]:
        if "-J" not in options:
            return [], 0
        asked = re.fullmatch(r"(\d+)-(\d+)(?::(\d+))?(?:%(\d+))?", last(options, "-J"))
        if not asked or int(asked[1]) >= int(asked[2]):
            raise Refusal("qsub: illegal -J value", 2)
        indices = range(int(asked[1]), int(asked[2]) + 1, int(asked[3] or 1))
        return list(indices), int(asked[4] or 0)

    def named(self, command: str, name: str) -> list[Job]:
        parts = re.fullmatch(r"(\d+)(?:\[(\d*)\])?(\.login)?", name)
        jobs = self.find(parts[1], parts[2]) if parts else []
        if not jobs:
            raise Refusal(f"{command}: Unknown Job Id {name}", 153)
        return jobs

    def awaited(self, command: str, depend: str) -> list[tuple[bool, list[Job]]]:
        items = [item.split(":") for item in depend.split(",") if item.startswith("after")]
        return [("ok" in kind, self.named(command, job)) for kind, job in items]

    def depend(self, job: Job) -> str:
        def item(side: str, must_succeed: bool, other: Job) -> str:
            return f"{side}{'ok' if must_succeed else 'any'}:{other.number}.login@login"

        links = [(later, ok, jobs[0]) for later in self.jobs for ok, jobs in later.after]
        after = [item("after", ok, earlier) for later, ok, earlier in links if later is job]
        before = [item("before", ok, later) for later, ok, earlier in links if earlier is job]
        return ",".join(after + before)

    def qalter(self, call: Call) -> None:
        options, (name,) = parse(call.args, "-W", "")
        after = self.awaited("qalter", last(options, "-W").removeprefix("depend="))
        job = self.named("qalter", name)[0]
        # OpenPBS does not tell the jobs that were waited for, so their failure still deletes it.
        job.after = after + [link for link in job.after if link[0] and link not in after]

    def qsub(self, call: Call) -> None:
        script = call.read()
        options, _ = parse(directives(script, "#PBS") + call.args, *self.qsub_options)
        if last(options, "-q", "workq") != "workq":
            raise Refusal("qsub: Unknown queue", 170)
        if not re.fullmatch(r"[\w.+-]+", last(options, "-N", "STDIN"), re.ASCII):
            raise Refusal("qsub: illegal -N value", 2)
        resources = settings(options.get("-l", []))
        chunks, scatter = self.chunks(resources)
        fields = [int(field) for field in resources.pop("walltime", "0:0:0").split(":")]
        for unknown in resources:
            raise Refusal(f"qsub: Unknown resource: {unknown}", 187)
        extras = dict(word.split("=", 1) for word in options.get("-W", []))
        scatter |= extras.get("x") == "nmatchpolicy:exactnode"
        indices, throttle = self.indices(options)
        number = next(self.numbers)
        self.enqueue(
            [
                Job(
                    number=number,
                    index=index,
                    chunks=chunks,
                    fits=place(chunks, scatter),
                    script=self.keep(f"{number}.SC", script),
                    output=last(options, "-o", f"{call.cwd}/STDIN.o{number}"),
                    env=settings(options.get("-v", [])),
                    cwd=call.cwd,
                    limit=fields[0] * 3600 + fields[1] * 60 + fields[2],
                    after=self.awaited("qsub", extras.get("depend", "")),
                    held="-h" in options,
                    throttle=throttle,
                )
                for index in elements(indices)
            ]
        )
        reply = f"{number}{'[]' if indices else ''}.login"
        call.say("Charged 12 units" if self.has("garbled") else reply)

    def lines(self, job: Job) -> list[str]:
        return [chunk.host for chunk in job.chunks for _ in range(chunk.ranks)]

    def variables(self, job: Job) -> Env:
        """A task gets these and nothing of its caller's. PBS's commands are not on its PATH."""
        name = f"{job.number}{'' if job.index is None else f'[{job.index}]'}.login"
        return (
            job.env
            | {
                "HOME": USER.pw_dir,
                "PATH": "/bin:/usr/bin",
                "PBS_CONF_FILE": str(self.directory / "pbs.conf"),
                "PBS_ENVIRONMENT": "PBS_BATCH",
                "PBS_JOBID": name,
                "PBS_NODEFILE": str(self.directory / f"{name}.nodes"),
                "PBS_O_WORKDIR": job.cwd,
            }
            | self.sizes(job)
        )

    def sizes(self, job: Job) -> Env:
        return dict.fromkeys(["NCPUS", "OMP_NUM_THREADS"], str(job.chunks[0].cpus))

    def launch(self, job: Job) -> Task:
        env = self.variables(job)
        self.keep(Path(env["PBS_NODEFILE"]).name, "\n".join(self.lines(job)) + "\n")
        scratch = self.directory / f"pbs.{env['PBS_JOBID']}"
        scratch.mkdir(mode=0o700)
        os.chown(scratch, USER.pw_uid, USER.pw_gid)
        env["TMPDIR"] = str(scratch)
        argv = ["/bin/sh", str(job.script)]
        return job.spawn(job.hosts()[0], argv, env, USER.pw_dir, [job.log])

    def placement(self, job: Job) -> Env:
        def vnode(chunk: Chunk) -> str:
            memory = f":mem={chunk.memory * 1024}kb" if chunk.memory else ""
            return f"({chunk.host}:ncpus={chunk.cpus}{memory})"

        return {
            "exec_host": "+".join(f"{c.host}/0*{c.cpus}" for c in job.chunks),
            "exec_vnode": "+".join(map(vnode, job.chunks)),
        }

    def attributes(self, jobs: list[Job], whole_array: bool) -> Env:
        job, states = jobs[0], {job.state for job in jobs}
        found = {"job_state": "H" if job.held or job.after else "Q"}
        if states == {"ended"}:
            found["job_state"] = self.final
        elif states != {"queued"}:
            found["job_state"] = "B" if whole_array else "R"
        if job.started and not whole_array:
            found |= self.placement(job)
            found["stime"] = time.asctime(time.gmtime(job.started))
        if job.limit:
            found["Resource_List.walltime"] = clock(job.limit)
        if depend := self.depend(job):
            found["depend"] = depend
        found["Variable_List"] = "module=() {\n    job_state = F\n},X=005"
        if not job.fits:
            found["comment"] = "Can Never Run: Not enough total nodes available"
        elif states == {"queued"} and self.has("paused"):
            found["comment"] = "Not Running: Not enough free nodes available"
        elif job.started and job.why == "deleted" and self.final == "F":
            found["comment"] = "Job run at noon and terminated by hpc@login"
        if states == {"ended"} and job.status is not None:
            status = job.status if job.status >= 0 else 256 - job.status
            status = {"time": self.out_of_time, "memory": self.out_of_memory, "deleted": 271}.get(
                job.why, status
            )
            found[self.status_key] = str(status)
        return found

    def version(self, call: Call) -> None:
        call.say("pbs_version = 23.06.06")

    def qstat(self, call: Call) -> None:
        options, names = parse(call.args, "", "-f -x --version")
        if "--version" in options:
            return self.version(call)
        if self.has("unwell"):
            raise Refusal("qstat: cannot connect to server login (errno=15010)")
        found = self.attributes(self.named("qstat", names[0]), "[]" in names[0])
        if self.final == "C" and "-x" in options:
            return call.say("<Data><Job></Job></Data>")
        if found["job_state"] == "F" and "-x" not in options:
            advice = "use -x or -H to obtain historical job information"
            raise Refusal(f"qstat: {names[0]} Job has finished, {advice}", 35)
        if self.has("wrapped"):
            text = json.dumps({"Jobs": {names[0]: found | {"X": "005"}}}, indent=4)
            return call.say(text.replace('"005"', "005"))
        rows = [f"    {key} = {value}" for key, value in found.items()]
        wrapped = ["\n\t".join(re.findall(".{1,40}", row, re.DOTALL)) for row in rows]
        return call.say("\n".join([f"Job Id: {names[0]}", *wrapped, ""]))

    def qdel(self, call: Call) -> None:
        alive = [job for job in self.named("qdel", call.args[0]) if job.state != "ended"]
        if not alive:
            raise Refusal(f"qdel: Job has finished {call.args[0]}", 35)
        for job in alive:
            job.stop("deleted")

    def qsig(self, call: Call) -> None:
        options, names = parse(call.args, "-s", "")
        self.named("qsig", names[0])[0].send(signal.Signals[last(options, "-s")])

    def qrerun(self, call: Call) -> None:
        raise Refusal(f"qrerun: Unauthorized Request  {call.args[0]}", 159)

    def pbsnodes(self, call: Call) -> None:
        node = {"resources_available": {"ncpus": CPUS, "mem": "4194304kb"}}
        call.say(json.dumps({"nodes": dict.fromkeys(NODES, node)}, indent=4))

    def enclosing(self, call: Call) -> Job:
        if "PBS_ENVIRONMENT" not in call.env:
            raise Refusal(f"{call.name}: not executing under PBS", 1)
        return self.named(call.name, call.env["PBS_JOBID"])[0]

    def task(self, job: Job, host: str, argv: list[str]) -> Task:
        return job.spawn(host, argv, self.variables(job), USER.pw_dir, [job.log])

    def pbsdsh(self, call: Call) -> None:
        job = self.enclosing(call)
        options, argv = parse(call.args, "-n", "")
        hosts = self.lines(job)
        if "-n" in options:
            hosts = [hosts[int(last(options, "-n")) % len(hosts)]]
        tasks = [self.task(job, host, argv) for host in hosts]
        call.outlives(ended(tasks))
        for number, task in enumerate(tasks):
            task.send(signal.SIGTERM)
            if status := task.status():
                status = {127: 254}.get(status, status if status > 0 else 256 - status)
                call.say(f"pbsdsh: task 0x{number:08X} exit status {status}")

    def pbs_tmrsh(self, call: Call) -> int:
        job, (host, *argv) = self.enclosing(call), call.args
        if host not in job.hosts():
            raise Refusal(f'pbs_tmrsh: host "{host}" is not a node in job')
        task = self.task(job, host, argv)
        call.outlives(ended([task]))
        return abs(task.status() or 0)


class Torque(Pbs):
    qsub_options = ("-l -q -A -N -r -W -j -o -v -t", "-h -n")
    final, out_of_time, out_of_memory, status_key = "C", -11, -10, "exit_status"

    def chunks(self, resources: Env) -> tuple[list[Chunk], bool]:
        count, *items = resources.pop("nodes", "1").split(":")
        cpus = int(settings(items).get("ppn", 1))
        memory = mebibytes(resources.pop("mem", "0mb")) // int(count)
        return [Chunk(cpus, cpus, memory) for _ in range(int(count))], False

    def indices(self, options: Options) -> tuple[list[int], int]:
        ranges, _, throttle = last(options, "-t").partition("%")
        ends = [item.split("-") for item in ranges.split(",") if item]
        indices = [n for end in ends for n in range(int(end[0]), int(end[-1]) + 1)]
        return indices, int(throttle or 0)

    def sizes(self, job: Job) -> Env:
        return {"PBS_NUM_NODES": str(len(job.hosts())), "PBS_VERSION": "TORQUE-6.1.3"}

    def placement(self, job: Job) -> Env:
        memory = sum(chunk.memory for chunk in job.chunks)
        return {"exec_host": "+".join(f"{c.host}/0-{c.cpus - 1}" for c in job.chunks)} | (
            {"Resource_List.mem": f"{memory}mb"} if memory else {}
        )

    def version(self, call: Call) -> None:
        call.complain("Version: 6.1.3\nCommit: 0")

    def pbsnodes(self, call: Call) -> None:
        raise Refusal("pbsnodes: invalid option -- 'F'", 1)


class Pals(Pbs):
    commands = (*Pbs.commands, "mpiexec")

    def mpiexec(self, call: Call) -> int:
        options, argv = parse(call.args, "-n --ppn --hosts --hostfile --cpu-bind", "--version")
        if "--version" in options:
            call.say("mpiexec version 1.4.0 revision 0123456789ab built Jan 01 2024")
            return 0
        job = self.enclosing(call)
        if "--hostfile" in options:
            hosts = Path(last(options, "--hostfile")).read_text().split()
        else:
            hosts = last(options, "--hosts").split(",")
        hosts = [host for host in hosts for _ in range(int(last(options, "--ppn", "1")))]
        tasks = [
            job.spawn(host, argv, call.env | {"PALS_RANKID": str(rank)}, call.cwd, call.streams[1:])
            for rank, host in enumerate(hosts[: int(last(options, "-n"))])
        ]
        call.outlives(lambda: ended(tasks)() or any(task.status() for task in tasks))
        for rank, task in enumerate(tasks):
            if status := task.status():
                how = f"exited with code {status}" if status > 0 else f"died from signal {-status}"
                call.complain(f"{hosts[rank]}: rank {rank} {how}")
            task.send(signal.SIGTERM)
        call.outlives(ended(tasks))
        return worst(tasks)

"""LSF and jsrun as they are documented, with every awkwardness that their users have reported."""

import json
import re
import signal
import time
from dataclasses import dataclass, field
from pathlib import Path

from batch import CPUS, Chunk, Job, Site, Task, elements, ended, place, worst
from calls import Call, Env, Options, Refusal, directives, last, parse

REASONS = {
    "deleted": "TERM_OWNER: job killed by owner",
    "orphaned": "TERM_ORPHAN_SYSTEM: orphaned job automatically terminated by LSF",
    "memory": "TERM_MEMLIMIT: job killed after reaching LSF memory usage limit",
    "time": "TERM_RUNLIMIT: job killed after reaching LSF run time limit",
}
NUMBERS = r"\{\d+(?:[-:]\d+)?(?:, ?\d+(?:-\d+)?)*\}"
ERF_SETTING = re.compile(
    r"app \d+: .+|cpu_index_using: (logical|physical)|launch_distribution: \w+"
    r"|(overlapping_rs|(skip_missing|oversubscribe)_(cpu|gpu|mem)): (allow|warn|error)"
)
ERF_RANK = re.compile(
    rf"rank: (\d+): \{{ host: (\d+); cpu: (?:\*|{NUMBERS}(?:, {NUMBERS})*) ?"
    rf"(?:; gpu: {NUMBERS} ?)?\}}(?: : app (\d+))?"
)


def read_erf(text: str) -> list[int]:
    """The number of each rank's host, from an explicit resource file."""
    hosts, apps = {}, dict[str, str]()
    for line in text.splitlines():
        if not line or ERF_SETTING.fullmatch(line):
            continue
        found = ERF_RANK.fullmatch(line)
        if not found:
            problem = "syntax error" if line.startswith("rank:") else "a rank id is required"
            raise Refusal(f"Error: {problem} in the ERF: {line}", 1)
        if apps.setdefault(found[2], found[3]) != found[3]:
            raise Refusal(f"Error: more than one app on host {found[2]}", 1)
        hosts[int(found[1])] = int(found[2])
    return [hosts[rank] for rank in range(len(hosts))]


class Lsf(Site):
    commands: tuple[str, ...] = ("bsub", "bjobs", "bkill", "brequeue", "blaunch")
    limit_signal = signal.SIGUSR2

    def __init__(self, directory: Path) -> None:
        super().__init__(directory)
        self.keep("lsf.conf", "LSF_UNIT_FOR_LIMITS=KB\n")

    def chunks(self, options: Options) -> tuple[list[Chunk], bool]:
        needs, slots = last(options, "-R"), int(last(options, "-n", "1"))
        if "-nnodes" in options:
            raise Refusal("nnodes: Illegal option. Job not submitted.")
        if last(options, "-M").isdigit() or re.search(r"mem=\d+[]/]", needs):
            raise Refusal("A size with no unit would be in KB here. Job not submitted.")
        span = re.search(r"span\[(ptile|block)=(\d+)]", needs)
        each = int(span[2]) if span else 1
        return [Chunk(each) for _ in range(slots // each)], "ptile" in needs

    def named(self, name: str) -> list[Job]:
        number, _, index = name.rstrip("]").partition("[")
        return self.find(number, index)

    def bsub(self, call: Call) -> None:
        valued = "-n -nnodes -R -M -W -q -P -J -w -o"
        _, command = parse(call.args, valued, "-hl -x -ti -H")
        script = Path(command[0]).read_text() if command else call.read()
        options, _ = parse(directives(script, "#BSUB") + call.args, valued, "-hl -x -ti -H")
        if (queue := last(options, "-q", "normal")) != "normal":
            raise Refusal(f"{queue}: No such queue. Job not submitted.")
        chunks, scatter = self.chunks(options)
        if not place(chunks, scatter):
            raise Refusal("Too many tasks requested. Job not submitted.")
        name = re.fullmatch(r"[^[]*(?:\[([\d,:-]+)\](?:%(\d+))?)?", last(options, "-J"))
        ranges = re.findall(r"(\d+)(?:-(\d+))?(?::(\d+))?", name[1] or "") if name else []
        indices = [n for a, b, c in ranges for n in range(int(a), int(b or a) + 1, int(c or 1))]
        if not name or 0 in indices:
            raise Refusal("Bad job name. Job not submitted.")
        after = re.findall(r"(done|ended)\((.*?)\)", last(options, "-w"))
        if not all(self.named(job) for _, job in after):
            raise Refusal("Dependency condition invalid or never satisfied. Job not submitted.")
        number = next(self.numbers)
        # LSF gives the request back in the site's unit, which here is KB.
        needs = re.sub(r"(\d+)MB", lambda size: f"{int(size[1]) * 1024}.00", last(options, "-R"))
        self.enqueue(
            [
                Job(
                    number=number,
                    index=index,
                    chunks=chunks,
                    fits=True,
                    script=self.keep(f"{number}.shell", script),
                    output=last(options, "-o", "/dev/null"),
                    env=call.env | {"LSB_EFFECTIVE_RSRCREQ": needs},
                    cwd=call.cwd,
                    limit=int(last(options, "-W", "0")) * 60,
                    after=[(test == "done", self.named(job)) for test, job in after],
                    held="-H" in options,
                    throttle=int(name[2] or 0),
                )
                for index in elements(indices)
            ]
        )
        call.say("Job is submitted to <7> project.")
        if not self.has("garbled") and "BSUB_QUIET" not in call.env:
            call.say(f"Job <{number}> is submitted to default queue <normal>.")

    def slots(self, job: Job) -> list[str]:
        return [chunk.host for chunk in job.chunks for _ in range(chunk.cpus)]

    def variables(self, job: Job) -> Env:
        """As in a large job, there is no LSB_HOSTS."""
        slots = self.slots(job)
        counts = [f"{host} {slots.count(host)} " for host in dict.fromkeys(slots)]
        return job.env | {
            "LSB_JOBID": str(job.number),
            "LSB_JOBINDEX": str(job.index or 0),
            "LSB_MCPU_HOSTS": "".join(counts),
            "LSF_ENVDIR": str(self.directory),
        }

    def launch(self, job: Job) -> Task:
        argv = ["/bin/sh", str(job.script)]
        return job.spawn(self.slots(job)[0], argv, self.variables(job), job.cwd, [job.log])

    def bjobs(self, call: Call) -> None:
        options, (name,) = parse(call.args, "-o", "-noheader -w")
        if self.has("unwell"):
            raise Refusal("LSF is down. Please wait ...")
        if not self.named(name):
            raise Refusal(f"Job <{name}> is not found")
        records = []
        for job in self.named(name):
            final = "DONE" if job.status == 0 and not job.why else "EXIT"
            used = time.time() - job.started
            fields = {
                "jobid": str(job.number),
                "stat": {"queued": "PEND", "running": "RUN"}.get(job.state, final),
                "exit_reason": REASONS.get(job.why) if job.state == "ended" else None,
                "pend_reason": "Not enough free nodes available;"
                if job.state == "queued"
                else None,
                "estimated_start_time": None,
                "exec_host": ":".join(self.slots(job)),
                "runtimelimit": f"{job.limit / 60}/host" if job.limit else None,
                "run_time": f"{used:.0f} second(s)",
            }
            *wanted, _ = last(options, "-o").split()
            records.append({field.upper(): fields[field] or "" for field in wanted})
        rows = ["|".join(value or "-" for value in record.values()) for record in records]
        call.say(json.dumps({"RECORDS": records}) if self.has("wrapped") else "\n".join(rows))

    def bkill(self, call: Call) -> None:
        options, (name,) = parse(call.args, "-s", "")
        alive = [job for job in self.named(name) if job.state != "ended"]
        if not alive:
            raise Refusal(f"Job <{name}>: Job has already finished")
        for job in alive:
            if "-s" in options:
                job.send(signal.Signals["SIG" + last(options, "-s")])
            else:
                job.stop("deleted", signal.SIGINT)
        call.say(f"Job <{name}> is being terminated")

    def brequeue(self, call: Call) -> None:
        self.named(call.args[0])[0].stop("requeued")

    def enclosing(self, call: Call) -> Job:
        if "LSB_JOBID" not in call.env:
            raise Refusal(f"{call.name}: it can be run only inside a job")
        return self.find(call.env["LSB_JOBID"], call.env["LSB_JOBINDEX"].lstrip("0"))[0]

    def blaunch(self, call: Call) -> int:
        job = self.enclosing(call)
        options, argv = parse(call.args, "-z -u", "-n -no-shell")
        hosts = last(options, "-z").split() or self.slots(job)
        if "-u" in options:
            hosts = Path(last(options, "-u")).read_text().split()
        if "-no-shell" not in options:
            argv = ["/bin/sh", "-c", " ".join(argv)]
        tasks = [job.spawn(host, argv, call.env, call.cwd, call.streams[1:]) for host in hosts]
        call.outlives(ended(tasks))
        for task in tasks:
            task.send(signal.SIGTERM)
        return worst(tasks)


@dataclass
class Step:
    job: Job
    parent: int
    hosts: list[str]
    rival: bool = False
    killed: bool = False
    tasks: list[Task] = field(default_factory=list)

    def state(self) -> str:
        if not self.tasks:
            return "Queued"
        return "Running" if not ended(self.tasks)() else "Killed" if self.killed else "Complete"


class Csm(Lsf):
    """Whole nodes behind a launch node. A rival's jsrun comes just before and after every other."""

    commands = (*Lsf.commands, "jsrun", "jslist", "jskill")

    def __init__(self, directory: Path) -> None:
        super().__init__(directory)
        self.steps: list[Step] = []

    def chunks(self, options: Options) -> tuple[list[Chunk], bool]:
        if {"-n", "-R", "-M"} & set(options):
            raise Refusal("Cannot combine -n, -R or -M with CSM options. Job not submitted.")
        return [Chunk(CPUS) for _ in range(int(last(options, "-nnodes", "1")))], True

    def slots(self, job: Job) -> list[str]:
        return ["login", *super().slots(job)]

    def variables(self, job: Job) -> Env:
        return super().variables(job) | {"CSM_ALLOCATION_ID": str(job.number + 5000)}

    def layout(self, call: Call, job: Job, options: Options) -> list[str]:
        """Each rank's host."""
        if "--erf_input" not in options:
            sets, per_host = int(last(options, "-n")), int(last(options, "-r", str(CPUS)))
            hosts = [host for host in job.hosts() for _ in range(per_host)][:sets]
            return [host for host in hosts for _ in range(int(last(options, "-a", "1")))]
        numbers = read_erf(Path(call.cwd, last(options, "--erf_input")).read_text())
        return [["login", *job.hosts()][number] for number in numbers]

    def add_rival(self, job: Job) -> None:
        task = job.spawn(job.hosts()[0], ["/bin/sleep", "600"], {}, "/", [job.log])
        self.steps.append(Step(job, 0, job.hosts()[:1], rival=True, tasks=[task]))

    def jsrun(self, call: Call) -> int:
        job = self.enclosing(call)
        valued = "-n -r -a -c -g -b -d -E --erf_input --use_reservation"
        options, argv = parse(call.args, valued, "")
        env = dict(call.env)
        for name, assigned, value in (word.partition("=") for word in options.get("-E", [])):
            if not assigned and name not in env:
                raise Refusal(f"Error: {name} is not set", 1)
            env[name] = value if assigned else env[name]
        step = Step(
            job, int(last(options, "--use_reservation", "0")), self.layout(call, job, options)
        )
        with self.lock:
            ahead = [other for other in self.steps if other.job is job and not other.rival]
            self.add_rival(job)
            self.steps.append(step)
            number = len(self.steps)
            self.add_rival(job)
        if step.parent and self.steps[step.parent - 1].rival:
            raise Refusal(f"Error: reservation {step.parent} is too small", 1)
        # A step waits for the cores that others hold, unless it runs in their reservation.
        busy = [] if step.parent else [task for other in ahead for task in other.tasks]
        if not call.outlives(ended(busy)):
            return 1
        for rank, host in enumerate(step.hosts):
            own = {"PMIX_NAMESPACE": str(number), "JSM_NAMESPACE_RANK": str(rank)}
            step.tasks.append(job.spawn(host, argv, env | own, call.cwd, call.streams[1:]))
        call.outlives(ended(step.tasks))
        return worst(step.tasks)

    def jslist(self, call: Call) -> None:
        job = self.enclosing(call)
        rows = [
            f"{number:5} {step.parent:4} {len(step.hosts):9}   various   various"
            f" {137 * step.killed:9} {step.state():>14}"
            for number, step in enumerate(self.steps, 1)
            if step.job is job
        ]
        heading = ["  parent cpus gpus exit", "ID ID\tnrs per RS per RS status status", "=" * 79]
        call.say("\n".join(heading + rows[1::2] + rows[::2]))

    def jskill(self, call: Call) -> None:
        step = self.steps[int(call.args[0]) - 1]
        step.killed = True
        for task in step.tasks:
            task.send(signal.SIGKILL)

"""Odd jobs. Each function returns once its jobs have reached their odd state."""

from pbsreset.testing.contract import awkward
from pbsreset.testing.contract.lab import wait_until
from tests.labs.openpbs import clock
from tests.seeded.oddity import Catalogue

JOBS = Catalogue()
_REAL_PBS = ("openpbs", "real")


def _resisting(name, trick):
    def start(lab):
        lab.start(f"{trick.replace('SLEEP', lab.sleeper(f'job/{name}'))}\nexec {lab.sleep}")
        wait_until(lambda: lab.processes(f"job/{name}"), f"job {name} to start")

    return start


for _name, _trick in awkward.IN_THE_SESSION.items():
    JOBS.add(name=_name)(_resisting(_name, _trick))
for _name, _trick in awkward.ESCAPING.items():
    JOBS.add("escapees", name=_name)(_resisting(_name, _trick))


@JOBS.add()
def plain(lab):
    lab.start(count=3, user=lab.other_user)


@JOBS.add()
def waiting(lab):
    lab.submit(count=2, state="queued")
    lab.submit(state="held", user=lab.other_user)


@JOBS.add()
def short_lived(lab):
    lab.submit("sleep 0.$(($$ % 9 + 1))", count=5)


@JOBS.add()
def respawning(lab):
    lab.start(f"while :; do {lab.sleep}; done")


@JOBS.add("arrays")
def arrays(lab):
    lab.start(array=2)
    lab.submit(array=300, state="queued")


@JOBS.add("survivors")
def finished_with_an_orphan(lab):
    escapee = lab.sleeper("job/survivor")
    (job,) = lab.submit(f"setsid -w sh -c '{escapee} &' </dev/null >/dev/null 2>&1")
    wait_until(lambda: lab.processes("job/survivor"), "the orphan to start")
    _await_end(lab, job)


def _await_end(lab, job):
    wait_until(lambda: all(one.state == "finished" for one in lab.jobs() if one.id == job), job)


@JOBS.add("openpbs")
def in_a_reservation(lab):
    lab.submit(flags=["-q", lab.reserve(3600)])


@JOBS.add("openpbs")
def suspended(lab):
    lab.pbs("qsig", "-s", "suspend", *lab.start())


@JOBS.add(*_REAL_PBS)
def in_a_running_reservation(lab):
    lab.start(flags=["-q", lab.reserve(3), "-l", "ncpus=1"])


@JOBS.add(*_REAL_PBS)
def dependent(lab):
    (first,) = lab.start()
    for kind in ("afterany", "afternotok"):
        lab.submit(flags=["-W", f"depend={kind}:{first}"])


@JOBS.add(*_REAL_PBS)
def due_later(lab):
    lab.submit(flags=["-a", clock(3600)])


@JOBS.add(*_REAL_PBS)
def oddly_described(lab):
    lab.start(flags=["-N", "a.b-c_1", "-A", "x;$(y)", "-v", "NOTE='Job Id: 7.x'", "-m", "abe"])


@JOBS.add(*_REAL_PBS)
def in_a_sandbox(lab):
    lab.start(f"mkdir -p a/b; chmod 0 a; exec {lab.sleep}", flags=["-W", "sandbox=PRIVATE"])


@JOBS.add(*_REAL_PBS)
def run_again(lab):
    (job,) = lab.start(f"echo some output; exec {lab.sleep}")
    lab.pbs("qhold", job, check=False)
    lab.pbs("qrerun", job)


@JOBS.add(*_REAL_PBS)
def finished_with_its_output_removed(lab):
    _await_end(lab, *lab.submit("true", flags=["-Roe"]))


@JOBS.add(*_REAL_PBS)
def submitting(lab):
    qsub = f"echo 'exec {lab.sleep}' | {lab.bin}/qsub -f -h -o /dev/null -e /dev/null"
    lab.start(f"(setsid sh {lab.script(f'while sleep 0.3; do {qsub}; done')} &)\nexec {lab.sleep}")

"""Reading a MoM's record of its jobs."""

import os
import random

from pbsreset.schedulers.openpbs.onhost.jobs import parse_printjob
from pbsreset.toolkit.onhost.marks import user_name

RULE = "-" * 51
JOB = (
    f"{RULE}\njobid:\t{{job}}\n{RULE}\nstate:\t\t0x4\nsubstate:\t0x2a (42)\nsvrflgs:\t0x21 (33)\n"
    "stime:\t\t1700000000\nobittime:\t\t0\nfile base:\t{base}\nqueue:\t\t\nunion type mom:\n"
    "\tsvraddr\t172818433\n\texitst\t0\n\tuid\t{uid}\n\tgid\t77\n"
)
TASK = (
    "\ntask file {file}\n\n\tparentjobid:\t{job}\n\tparentnode:\t-1\n\tmyvnode:\t0\n"
    "\tparenttask:\t0\n\ttask:\t\t1\n\tstatus:\t\t{status}\n\tsid:\t\t{session}\n\texitstat:\t0\n"
)
RUNNING = "1\tTI_STATE_RUNNING"
STATES = [RUNNING, RUNNING, "0\tTI_STATE_EMBRYO", "2\tTI_STATE_EXITED", "3\tTI_STATE_DEAD"]


def random_listing(draw, folder):
    """Writes the jobs' files. Gives the listing, and what should be read from it."""
    text, wanted = "", {}
    for number in range(draw.randint(1, 6)):
        job = f"{number}{draw.choice(['', '[7]'])}.{draw.choice(['head', 'head.example.org'])}"
        base, uid = draw.choice([job, f"{number}.short", ""]), draw.choice([0, 65534, 4000000])
        text += JOB.format(job=job, base=base, uid=uid)
        file, cookie = folder / f"{base or job}.JB", f"{draw.getrandbits(128):032X}"
        if has_file := draw.random() < 0.8:
            forged = b"Variable_List\0PBS_JOBCOOKIE=" + b"F" * 32 + b"\0"
            file.write_bytes(draw.randbytes(40) + forged + f"cookie\0{cookie}\0".encode())
        sessions = []
        for task in range(draw.randrange(4)):
            status, session = draw.choice(STATES), draw.choice([1, 1, -1]) * draw.randint(2, 10**6)
            task_file = folder / f"{number}-{task}"
            text += TASK.format(file=task_file, job=job, status=status, session=session)
            if draw.random() < 0.8:
                task_file.touch()
                os.utime(task_file, (0, 1000 + task))
                sessions += [(session, 1000 + task)] if status == RUNNING and session > 0 else []
        secrets = [f"PBS_JOBCOOKIE={cookie}\0PBS_JOBID={job}"] if has_file else []
        wanted[str(file)] = (job, user_name(uid), secrets, sessions)
    return text, wanted


def read(text, folder):
    return {
        file: (job, user, secrets, [(session, round(when)) for session, when in sessions])
        for file, (job, user, secrets, sessions, *_) in parse_printjob(text, str(folder)).items()
    }


def listings(tmp_path):
    for seed in range(100):
        draw, folder = random.Random(seed), tmp_path / f"jobs {seed}"
        folder.mkdir()
        yield draw, folder, *random_listing(draw, folder)


def test_each_job_gets_its_owner_its_cookie_and_its_running_tasks_only(tmp_path):
    for _, folder, text, wanted in listings(tmp_path):
        assert read(text, folder) == wanted, text


def test_a_listing_that_breaks_off_never_gives_a_wrong_session(tmp_path):
    for draw, folder, text, wanted in listings(tmp_path):
        true = {(job, one) for job, _, _, sessions in wanted.values() for one in sessions}
        for _ in range(30):
            cut = text[: draw.randrange(len(text))]
            found = read(cut, folder).values()
            assert {(job, one) for job, _, _, sessions in found for one in sessions} <= true, cut

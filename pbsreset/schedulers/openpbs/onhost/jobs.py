"""What this host's MoM knows of its jobs, read from files so that it works with the MoM dead."""

import glob
import os
import re
import subprocess
from contextlib import suppress
from typing import Dict, List, Optional

from pbsreset.onhost import files, killing, strays
from pbsreset.onhost.marks import Mark, user_name
from pbsreset.schedulers.openpbs.onhost import conf, hook_runs, job_helpers
from pbsreset.schedulers.openpbs.onhost.census import Census, is_owner

_FILES_PER_CALL = 2000
_PRINTJOB_SECONDS = _KILL_SECONDS = 30
# A task's file is written just after its session starts, by a clock that lags a tick or two.
_CLOCK_SLACK_SECONDS = 0.03
_LOGGED = re.compile(
    rb"(?P<when>\d\d/\d\d/\d{4} \d\d:\d\d:\d\d)[.\d]*;\w+;[^;]+;Job;(?P<job>[^;]+);"
    rb"((?P<begins>Started, pid|JOIN_JOB)|Terminated|kill_job|Obit sent|KILL_JOB)"
)
_COOKIE = re.compile(rb"cookie\0([0-9A-Fa-f]{32})\0")
_RUNNING_TASK = re.compile(
    r"^task file (.*)\n(?:\n|\t.*\n)*?\tstatus:\s+1\s.*\n\tsid:\s+(\d+)\n", re.M
)


def marks(with_hook_runs: bool) -> List[Mark]:
    settings = conf.load()
    recorded = _recorded(settings) if is_owner(settings) else []
    census = Census(settings)
    return [
        *recorded,
        *_strays(settings, recorded, census),
        *job_helpers.marks(settings, census, {mark.job: mark.user for mark in recorded}),
        *(hook_runs.lingering(census) if with_hook_runs else []),
    ]


def _strays(settings: conf.Conf, recorded: List[Mark], census: Census) -> List[Mark]:
    known = {mark.job for mark in recorded if mark.secrets}
    return strays.marks(settings.mom_home, known, _LOGGED, census.everyone)


def number(job: str) -> str:
    """What an array and its subjobs have in common."""
    return re.split(r"[.\[]", job)[0]


def held(user: Optional[str]) -> List[str]:
    """The jobs that the MoM still holds."""
    settings = conf.load()
    if is_owner(settings) and user is None:
        return [os.path.basename(path)[: -len(".JB")] for path in _job_files(settings)]
    if is_owner(settings):
        return [mark.job for mark in _recorded(settings) if mark.user == user]
    # An ordinary user can see only the files that go when the MoM lets go of a job.
    found = []
    for job in map(os.path.basename, glob.glob(f"{glob.escape(settings.mom_home)}/aux/*")):
        with suppress(FileNotFoundError):
            if user in (None, user_name(os.stat(f"{settings.mom_home}/spool/{job}.OU").st_uid)):
                found.append(job)
    return found


def _job_files(settings: conf.Conf) -> List[str]:
    folder = f"{settings.mom_home}/mom_priv/jobs"
    try:
        return [f"{folder}/{name}" for name in os.listdir(folder) if name.endswith(".JB")]
    except FileNotFoundError:
        return []


def _recorded(settings: conf.Conf) -> List[Mark]:
    found: List[Mark] = []
    waiting = _job_files(settings)
    while waiting:
        batch, waiting = waiting[:_FILES_PER_CALL], waiting[_FILES_PER_CALL:]
        # With -a it prints no attribute, and so no text that a user wrote. The script around
        # the binary would execute pbs.conf.
        try:
            printed = subprocess.run(
                [f"{settings.exec_dir}/bin/printjob.bin", "-a", *batch],
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=settings.client_environment(),
                timeout=_PRINTJOB_SECONDS,
            )
        except subprocess.TimeoutExpired:
            raise TimeoutError("timed out waiting for printjob") from None
        read = parse_printjob(os.fsdecode(printed.stdout), f"{settings.mom_home}/mom_priv/jobs")
        found += read.values()
        if printed.returncode:
            # It stops at a file that has gone or is damaged. Go on after that one.
            waiting = [path for path in batch if path not in read][1:] + waiting
    return found


def parse_printjob(text: str, folder: str) -> Dict[str, Mark]:
    """A mark for each job file."""
    found = {}
    for block in re.split(r"^jobid:\t", text, flags=re.M)[1:]:
        job = block.partition("\n")[0]
        base = re.search(r"^file base:\t(\S+)$", block, re.M)
        uid = re.search(r"^\tuid\t(\d+)\n", block, re.M)
        path = f"{folder}/{base.group(1) if base else job}.JB"
        sessions, secrets = [], []
        for task_file, session in _RUNNING_TASK.findall(block):
            with suppress(FileNotFoundError):
                sessions.append((int(session), os.path.getmtime(task_file) + _CLOCK_SLACK_SECONDS))
        with suppress(FileNotFoundError), open(path, "rb") as file:
            secrets = ["PBS_JOBCOOKIE=" + value.decode() for value in _COOKIE.findall(file.read())]
        found[path] = Mark(job, user_name(int(uid.group(1))) if uid else "", secrets, sessions)
    return found


def discard_all() -> None:
    """Remove what a MoM would have removed when its jobs ended. The MoM must be dead."""
    settings = conf.load()
    home, options = settings.mom_home, _mom_options(settings)
    recorded = _recorded(settings)
    # These files are the only evidence for a job that began in the MoM's last moments.
    killing.kill_jobs([*recorded, *_strays(settings, recorded, Census(settings))], _KILL_SECONDS)
    ids = {mark.job for mark in recorded}
    users_homes = [os.path.expanduser("~" + user) for user in {mark.user for mark in recorded}]
    for root in filter(None, [options.get("$jobdir_root"), *users_homes]):
        sandboxes = glob.glob(f"{glob.escape(root)}/pbs.*.???")
        files.remove(*(path for path in sandboxes if os.path.basename(path)[4:-4] in ids))
    for name in ("spool/%s.OU", "spool/%s.ER", "aux/%s", "checkpoint/%s.CK"):
        files.remove(*(f"{home}/{name % job}" for job in ids))
    # Job numbers start again with a new home, and a job whose tmpdir exists already is held.
    server = re.escape(settings.server.partition(".")[0])
    tmpdir_name = re.compile(rf"pbs\.\d+(\[\d*\])?\.{server}(\.[\w.-]+)?$", re.IGNORECASE)
    for folder in {settings.values.get("PBS_TMPDIR", "/var/tmp"), options.get("$tmpdir")}:
        names = os.listdir(folder) if folder and os.path.isdir(folder) else []
        files.remove(*(f"{folder}/{name}" for name in names if tmpdir_name.match(name)))
    files.empty(f"{home}/mom_priv/jobs")


def _mom_options(settings: conf.Conf) -> Dict[str, str]:
    try:
        with open(f"{settings.mom_home}/mom_priv/config", errors="surrogateescape") as file:
            return {words[0]: words[1] for words in map(str.split, file) if len(words) > 1}
    except FileNotFoundError:
        return {}

"""What this host's MoMs know of their jobs, read from files so that it works with them dead."""

import os
import re
import subprocess
from contextlib import suppress
from typing import Dict, List, Optional, Sequence

from pbsreset.schedulers.openpbs.onhost import conf, further_moms
from pbsreset.schedulers.pbs_family.onhost import half_received, strays
from pbsreset.toolkit.onhost import cgroups, files, killing, processes
from pbsreset.toolkit.onhost.marks import Mark
from pbsreset.toolkit.onhost.processes import user_name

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


def marks(
    settings: conf.Conf, homes: Sequence[str], everyone: Dict[int, processes.Process]
) -> List[Mark]:
    """Of the MoMs with these homes."""
    found = []
    for home in homes:
        recorded = _recorded(settings, home) if settings.is_owner() else []
        found += strays.added_to(recorded, home, _LOGGED, everyone, settings.home)
    return found


def number(job: str) -> str:
    """What an array and its subjobs have in common."""
    return re.split(r"[.\[]", job)[0]


def held(user: Optional[str]) -> List[str]:
    """The jobs that the MoMs still hold."""
    settings = conf.load()
    return [job for home in _homes_in_use(settings) for job in _held(settings, home, user)]


def held_or_half_received() -> List[str]:
    settings = conf.load()
    homes = _homes_in_use(settings)
    return [job for home in homes for job in _held(settings, home, None) + half_received.jobs(home)]


def discard_half_received() -> None:
    for home in _homes_in_use(conf.load()):
        half_received.discard(home)


def _homes_in_use(settings: conf.Conf) -> List[str]:
    """A further MoM that is dead is left out, since it may never be started again."""
    first, *others = further_moms.homes(settings, processes.scan())
    return [first, *filter(further_moms.is_running, others)]


def _held(settings: conf.Conf, home: str, user: Optional[str]) -> List[str]:
    if settings.is_owner() and user is None:
        return [os.path.basename(path)[: -len(".JB")] for path in _job_files(home)]
    if settings.is_owner():
        return [mark.job for mark in _recorded(settings, home) if mark.user == user]
    # Use the node files and output files, since an ordinary user can see no others.
    found = []
    for job in map(os.path.basename, files.matching(home, ["aux/*"])):
        with suppress(FileNotFoundError):
            if user in (None, user_name(os.stat(f"{home}/spool/{job}.OU").st_uid)):
                found.append(job)
    return found


def _job_files(home: str) -> List[str]:
    folder = f"{home}/mom_priv/jobs"
    return [f"{folder}/{name}" for name in files.names(folder) if name.endswith(".JB")]


def _recorded(settings: conf.Conf, home: str) -> List[Mark]:
    found: List[Mark] = []
    waiting = _job_files(home)
    while waiting:
        batch, waiting = waiting[:_FILES_PER_CALL], waiting[_FILES_PER_CALL:]
        # Run the binary, since the script around it would execute pbs.conf. With -a it prints no
        # attribute, and so no text that a user wrote.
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
        read = parse_printjob(os.fsdecode(printed.stdout), f"{home}/mom_priv/jobs")
        found += read.values()
        if printed.returncode:
            # Continue after the file at which printjob stopped, which has vanished or is damaged.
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
            # Require the id too: MoMs that start in the same second hand out the same cookies.
            cookies = _COOKIE.findall(file.read())
            secrets = [f"PBS_JOBCOOKIE={one.decode()}\0PBS_JOBID={job}" for one in cookies]
        found[path] = Mark(job, user_name(int(uid.group(1))) if uid else "", secrets, sessions)
    return found


def discard_all(further_homes: Sequence[str] = ()) -> None:
    """Remove what the MoMs would have removed when their jobs ended. They must be dead."""
    settings = conf.load()
    for home in [settings.mom_home, *further_homes]:
        _discard(settings, home)


def _discard(settings: conf.Conf, home: str) -> None:
    options = dict(re.findall(r"^\s*(\S+)[ \t]+(\S+)", files.text(f"{home}/mom_priv/config"), re.M))
    recorded = _recorded(settings, home)
    # Kill first: these files are the only evidence for a job begun in the MoM's last moments.
    killing.kill_jobs(strays.added_to(recorded, home, _LOGGED, processes.table()), _KILL_SECONDS)
    ids = {mark.job for mark in recorded}
    # Remove the cgroups that the hook pbs_cgroups has made for them.
    made = cgroups.matching(["/*.service/jobid/*"]) if ids else ()
    cgroups.remove_empty(path for path in made if os.path.basename(path) in ids)
    users_homes = [os.path.expanduser("~" + user) for user in {mark.user for mark in recorded}]
    for root in filter(None, [options.get("$jobdir_root"), *users_homes]):
        sandboxes = files.matching(root, ["pbs.*.???"])
        files.remove(*(path for path in sandboxes if os.path.basename(path)[4:-4] in ids))
    for name in ("spool/%s.OU", "spool/%s.ER", "aux/%s", "checkpoint/%s.CK"):
        files.remove(*(f"{home}/{name % job}" for job in ids))
    # Remove this server's job tmpdirs: numbers start again, and a job whose tmpdir exists is held.
    server = re.escape(settings.server.partition(".")[0])
    tmpdir_name = re.compile(rf"pbs\.\d+(\[\d*\])?\.{server}(\.[\w.-]+)?$", re.IGNORECASE)
    for folder in {settings.values.get("PBS_TMPDIR", "/var/tmp"), options.get("$tmpdir")}:
        names = files.names(folder) if folder else []
        files.remove(*(f"{folder}/{name}" for name in names if tmpdir_name.match(name)))
    files.empty(f"{home}/mom_priv/jobs")

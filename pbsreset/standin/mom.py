"""pbs_mom: runs the jobs that the server lists, and keeps files from which to find them again."""

import json
import os
import pwd
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from pbsreset.standin import daemons, tags
from pbsreset.standin.layout import EXEC, HOME, HOST, ROOT, TMPDIR, log
from pbsreset.standin.library import Attributes, Library
from pbsreset.toolkit.onhost import processes, procfs

_JOBS = HOME / "mom_priv" / "jobs"
_STARTS_PER_EXCHANGE = 10
# How the exit status of a job shows the signal that ended it.
_SIGNALLED = 256


def _record(job_file: Path) -> dict[str, Any]:
    record: dict[str, Any] = json.loads(job_file.read_bytes().rpartition(b"\0")[2])
    return record


def _log(name: str, text: str) -> None:
    log("mom_logs", f"0008;pbs_mom;Job;{name};{text}")


class Mom:
    def __init__(self) -> None:
        self._jobs = {file.stem: _record(file) for file in _JOBS.glob("*.JB")}
        self._children: dict[str, subprocess.Popen[bytes]] = {}

    def exchange(self, server: Library) -> bool:
        self._notice_exits()
        orders: dict[str, Attributes] = server.request("exchange", self._jobs)
        for name, job in list(self._jobs.items()):
            if "exit" in job or "held" in job:
                self._forget(name)
            elif name in orders:
                job["confirmed"] = True
                self._obey(name, orders.pop(name))
            elif not job.get("confirmed"):
                self._signal(name, signal.SIGKILL)
            # Otherwise its deletion was forced. A real server would tell a MoM that it can reach;
            # this one never does, which is the worst that a reset has to expect.
        for name in list(orders)[:_STARTS_PER_EXCHANGE]:
            try:
                self._start(name, orders[name])
            except FileExistsError:
                self._jobs[name] = {"held": "possible security breach of job tmpdir"}
            except (OSError, KeyError, ValueError, subprocess.SubprocessError) as error:
                _log(name, f"could not start: {error!r}")
                self._jobs[name] = {"exit": -1}
        return bool(orders)

    def _notice_exits(self) -> None:
        for name, job in self._jobs.items():
            if "exit" in job or "held" in job:
                continue
            if child := self._children.get(name):
                code = child.poll()
            else:
                leader = processes.read(job["sid"])
                code = None if leader and leader.started == job["started"] else -signal.SIGKILL
            if code is not None:
                job["exit"] = code if code >= 0 else _SIGNALLED - code
                self._signal(name, signal.SIGKILL)
                _log(name, "Terminated")

    def _obey(self, name: str, order: Attributes) -> None:
        job = self._jobs[name]
        if order["job_state"] != job.get("state", "R"):
            job["state"] = order["job_state"]
            self._signal(name, signal.SIGSTOP if job["state"] == "S" else signal.SIGCONT)
        if "_ending" in order and "kill_at" not in job:
            job["kill_at"] = time.monotonic() + float(order["_ending"])
            _log(name, "kill_job")
            self._signal(name, signal.SIGTERM)
        elif "_ending" in order and job["kill_at"] < time.monotonic():
            self._signal(name, signal.SIGKILL)

    def _signal(self, name: str, number: int) -> None:
        """Only the job's session: a process that called setsid is out of a MoM's sight."""
        session = self._jobs[name]["sid"]
        for pid in procfs.pids():
            with suppress(OSError):
                if os.getsid(pid) == session and tags.wears(pid, ROOT, tags.JOB):
                    os.kill(pid, number)

    def _start(self, name: str, job: Attributes) -> None:
        # PBS minds only a tmpdir of another owner, which a stand-in without root cannot have.
        (tmpdir := TMPDIR / f"pbs.{name}").mkdir(0o700)
        user, cookie = _account(job["euser"]), os.urandom(16).hex().upper()
        script, output = _JOBS / f"{name}.SC", HOME / "spool" / f"{name}.OU"
        script.write_bytes(os.fsencode(job["_script"]))
        (HOME / "aux" / name).write_text(HOST + "\n")
        environment = {"PATH": f"{EXEC}/bin:/usr/bin:/bin", "HOME": user.pw_dir}
        environment |= json.loads(job["_variables"])
        environment |= {"PBS_JOBID": name, "PBS_JOBCOOKIE": cookie, "TMPDIR": str(tmpdir)}
        environment |= {"PBS_ARRAY_INDEX": job["array_index"]} if "array_index" in job else {}
        other = user.pw_uid != os.geteuid()
        with open(output, "xb") as out:
            for path in (tmpdir, script, output) if other else ():
                os.lchown(path, user.pw_uid, user.pw_gid)
            script.chmod(0o700)
            child = self._children[name] = subprocess.Popen(
                [script] if job["_script"].startswith("#!") else ["/bin/sh", script],
                stdout=out,
                stderr=out,
                cwd=tmpdir,
                env=environment,
                start_new_session=True,
                preexec_fn=lambda: tags.wear(ROOT, tags.JOB),
                user=user.pw_uid if other else None,
                group=user.pw_gid if other else None,
                extra_groups=[] if other else None,
            )
        leader = processes.read(child.pid)
        record = {"sid": child.pid, "started": leader and leader.started, "uid": user.pw_uid}
        self._jobs[name] = record
        (_JOBS / f"{name}.TK").mkdir()
        (_JOBS / f"{name}.TK" / "00000001").touch()
        draft = _JOBS / f"{name}.JC"
        draft.write_text(f"cookie\0{cookie}\0{json.dumps(record | {'confirmed': True})}")
        draft.chmod(0o600)
        draft.replace(_JOBS / f"{name}.JB")
        _log(name, f"Started, pid = {child.pid}")

    def _forget(self, name: str) -> None:
        self._children.pop(name, None)
        if "held" not in self._jobs.pop(name):
            for folder in (TMPDIR / f"pbs.{name}", _JOBS / f"{name}.TK"):
                shutil.rmtree(folder, ignore_errors=True)
            for file in ("aux/%s", "spool/%s.OU", "mom_priv/jobs/%s.SC", "mom_priv/jobs/%s.JB"):
                (HOME / (file % name)).unlink(missing_ok=True)


def main(words: list[str]) -> None:
    """It always takes over the jobs that still run, as with -p."""
    daemons.start("pbs_mom", lambda: lambda: daemons.keep_calling(Mom().exchange))


def printjob(words: list[str]) -> None:
    for file in [Path(word) for word in words if word != "-a"]:
        try:
            job = _record(file)
        except (OSError, ValueError) as error:
            sys.exit(f"printjob: {error}")
        print(f"jobid:\t{file.stem}\nfile base:\t{file.stem}\nunion type mom:\n\tuid\t{job['uid']}")
        print(f"\ntask file {file.with_suffix('.TK')}/00000001\n")
        print(f"\tstatus:\t\t1\tTI_STATE_RUNNING\n\tsid:\t\t{job['sid']}")


def _account(user: str) -> pwd.struct_passwd:
    """The server knows a user who has no entry in /etc/passwd by number."""
    if user == str(os.geteuid()):
        return pwd.struct_passwd((user, "x", os.geteuid(), os.getegid(), "", "/", "/bin/sh"))
    return pwd.getpwnam(user)

"""Lists the jobs, reservations and triggers that a request covers."""

from __future__ import annotations

import glob
import os
import pwd
import re
from collections.abc import Mapping
from dataclasses import replace
from datetime import datetime
from typing import NamedTuple

from pbsreset.plugin import Job, JobOutput
from pbsreset.schedulers.slurm.cluster import SlurmCluster
from pbsreset.schedulers.slurm.onhost import ages
from pbsreset.schedulers.slurm.onhost.conf import Conf
from pbsreset.schedulers.slurm.onhost.jobs import Life

_FINISHED = frozenset(
    [
        "BOOT_FAIL",
        "CANCELLED",
        "COMPLETED",
        "DEADLINE",
        "FAILED",
        "NODE_FAIL",
        "OUT_OF_MEMORY",
        "PREEMPTED",
        "REVOKED",
        "TIMEOUT",
    ]
)
_WAITING = frozenset(["PENDING", "REQUEUED", "REQUEUE_FED", "REQUEUE_HOLD", "SPECIAL_EXIT"])
_FIELDS = ["JobID", "ArrayJobID", "HetJobID", "State", "UserID", "Reservation"]
_FIELDS += ["NodeList", "SubmitTime", "StartTime", "EndTime"]
# In the name of an output file: %a for a job that is no array, and the most digits of padding.
_NO_TASK, _WIDEST_NUMBER = 4294967294, 10
# A trigger's number, its kind, and for a job's trigger that job. Only SlurmUser can set one.
_TRIGGER = re.compile(r"^ *(\d+) +(\S+) +(\S+)", re.M)
# A name may hold spaces, equals signs and newlines, so it takes several fields to mark its end.
_RESERVATION = re.compile(
    r"^ReservationName=(.*?) StartTime=(\S+) EndTime=\S+ Duration=\S+ +Nodes=\S* NodeCnt=",
    re.M | re.S,
)


class Listed(NamedTuple):
    id: str
    whole: str
    """The array or heterogeneous job that it is a part of, or else its own id."""
    state: str
    uid: int
    nodes: str
    submitted: str
    began: str
    ended: str
    details: list[str]

    @property
    def is_finished(self) -> bool:
        return self.state in _FINISHED

    @property
    def is_waiting(self) -> bool:
        return self.state in _WAITING

    def completing_by(self, moment: float) -> bool:
        """Whether it had ended by then, and slurmctld is still waiting to hear so from a node."""
        return self.state == "COMPLETING" and _is_before(self.ended, moment)


class Inventory:
    def __init__(self, cluster: SlurmCluster) -> None:
        self._cluster, self._request = cluster, cluster.context.request
        self.seen: dict[str, Listed] = {}
        """Every job in scope that has been listed so far."""
        self.spared: dict[str, str] = {}
        """For each job that has been listed and must stay, its whole."""
        self._starts: dict[str, str] = {}
        """When each of the reservations that were last listed begins."""

    def jobs(self, *details: str) -> list[Listed]:
        request = self._request
        # End each field with a word that no user can foresee: names and comments may hold newlines.
        end, fields = f"|{os.urandom(8).hex()}", [*_FIELDS, *details]
        form = ",".join(f"{field}:{end}" for field in fields)
        options = ["--all", "--local", "--noheader", "--states=all", f"--Format={form}"]
        options += [f"--user={pwd.getpwnam(request.user).pw_uid}"] if request.user else []
        values, found = self._cluster.ask("squeue", *options).split(end), []
        for start in range(0, len(values) - 1, len(fields)):
            job, array, leader, state, uid, reservation, *rest = values[start : start + len(fields)]
            whole = leader if leader.isdecimal() else array
            is_covered = request.only != "reservations" or reservation != "(null)"
            if is_covered and request.spares(whole):
                self.spared[job.strip()] = whole
            elif is_covered:
                nodes, submitted, began, ended, *rest = rest
                times = submitted, began, ended
                found.append(Listed(job.strip(), whole, state, int(uid), nodes, *times, rest))
        self.seen |= {job.id: job for job in found}
        return found

    def lives(self) -> list[Life]:
        """Of the finished jobs seen so far. One that never ran has no nodes."""
        return [
            # Slurm rounds times down to whole seconds.
            (job.id, job.uid, job.nodes, int(job.began), int(job.ended) + 1)
            for job in self.seen.values()
            if job.is_finished and job.nodes and job.began.isdecimal() and job.ended.isdecimal()
        ]

    def reservations(self) -> list[str]:
        """They belong to the site, so none is in the scope of one user."""
        if self._request.user or self._request.only == "jobs":
            return []
        listed = _RESERVATION.findall(self._cluster.scontrol("--oneliner", "show", "reservation"))
        self._starts = {name: start for name, start in listed if not self._request.spares(name)}
        return list(self._starts)

    def older_than(self, moment: float, with_finished: bool) -> list[str]:
        """Of the jobs and reservations that have been listed."""
        wholes = {
            job.whole: None
            for job in self.seen.values()
            if (with_finished or not job.is_finished) and _is_before(job.submitted, moment)
        }
        log = self._cluster.conf["SlurmctldLogFile"]
        created = ages.reservations_created(log) if self._starts and log else {}
        reservations = [
            name
            for name, start in self._starts.items()
            # scontrol prints the start in our own time zone. A reservation is never created after
            # its start.
            if min(datetime.fromisoformat(start).timestamp(), created.get(name, moment)) < moment
        ]
        return [*map("job {}".format, wholes), *map("reservation {}".format, reservations)]

    def triggers(self) -> list[str]:
        """A job's trigger stays with its job. The others are the site's, and no one user's."""
        request = self._request
        if not self._cluster.site.privileged or request.own_scope:
            return []
        listed = _TRIGGER.findall(self._cluster.ask("strigger", "--get", "--noheader"))
        if not (request.spares_jobs or request.only):
            return [number for number, _, _ in listed]
        return [
            number
            for number, kind, job in listed
            if (job in self.seen if kind == "job" else not (request.user or request.only))
        ]

    def for_people(self) -> list[Job]:
        found, parts = {}, dict[str, list[str]]()
        for job in self.jobs("Name", "Reason", "exit_code", "Network", "WCKey"):
            name, reason, status, network, wckey = job.details
            parts.setdefault(job.whole, []).append(job.id)
            # An array is listed once, by a task that has not finished if there is one.
            if job.whole not in found or not job.is_finished:
                found[job.whole] = Job(
                    job.whole,
                    job.state.lower(),
                    name,
                    "" if reason == "None" else reason,
                    str(exit_status(status)) if job.is_finished else "",
                    ending=job.state == "COMPLETING",
                    finished=job.is_finished,
                    tagged_with=f"{network} {wckey}",
                )
        reserved = [Job(name, "reserved", is_reservation=True) for name in self.reservations()]
        return [*(replace(job, parts=tuple(parts[job.id])) for job in found.values()), *reserved]

    def outputs(self) -> list[JobOutput]:
        found = []
        fields = "WorkDir", "StdOut", "StdErr", "Name", "UserName", "ArrayTaskID", "BatchHost"
        for job in sorted(self.jobs(*fields), key=lambda job: int(job.id)):
            folder, out, errors, name, user, task, node = job.details
            files, number = [out, errors], int(job.id)
            symbols = {"x": name, "u": user, "s": "batch", "%": "%", "n": 0, "t": 0}
            symbols |= {"j": number, "J": number, "A": number, "a": _NO_TASK}
            if task.isdecimal():
                symbols |= {"A": int(job.whole), "a": int(task), "b": int(task) % 10}
                # Before 24.05, squeue shows a task's default file as if it were a plain job's.
                files.append("slurm-%A_%a.out")
            # %N is the host's name, which need not be the node's.
            paths = {
                os.path.join(folder, _expanded(file, symbols | {"N": host})): None
                for file in files
                for host in (node, os.uname().nodename.partition(".")[0])
            }
            found.append(JobOutput(job.whole, job.uid, list(map(glob.escape, paths))))
        return found


def _expanded(file: str, symbols: Mapping[str, object]) -> str:
    """The file that one of sbatch's filename patterns names. A number may be padded, as in %4j.

    A wildcard in a symbol's place would bring the user's other files into a test's report.
    """
    if "\\" in file:  # It turns the symbols off.
        return file.replace("\\", "")

    def value_of(found: re.Match[str]) -> str:
        value, width = symbols.get(found[2], found[0]), min(int(found[1] or 0), _WIDEST_NUMBER)
        return str(value).zfill(width if isinstance(value, int) else 0)

    return re.sub(r"%(\d{0,9})(.)", value_of, file)


def _is_before(shown: str, moment: float) -> bool:
    return shown.isdecimal() and int(shown) < moment


def tag_variables(conf: Conf, tag: str, environment: Mapping[str, str]) -> dict[str, str]:
    """A variable overrides a script's own option, so the tag goes in a field that is not in use."""
    enforced = conf["AccountingStorageEnforce"].lower()
    is_in_use = {
        # Only a switch plugin reads --network.
        "NETWORK": conf["SwitchType"].lower() not in ("", "switch/none"),
        # An unknown wckey would be rejected, or get a row in the database.
        "WCKEY": conf["TrackWCKey"].lower() in ("yes", "true", "1", "up")
        or "wckey" in enforced
        or "all" in enforced,
    }
    for field in (field for field in is_in_use if not is_in_use[field]):
        names = [f"{command}_{field}" for command in ("SBATCH", "SALLOC", "SLURM")]
        if all(environment.get(name, tag).startswith("pbsreset-") for name in names):
            return dict.fromkeys(names, tag)
    return {}


def exit_status(text: str) -> int:
    """Negative for a signal. Up to 23.02 squeue gives what wait(2) does, later STATUS:SIGNAL."""
    status, is_split, number = text.partition(":")
    code, killed_by = (int(status), int(number)) if is_split else divmod(int(status), 256)
    return -killed_by or code

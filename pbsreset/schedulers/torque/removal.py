"""Counts the jobs in scope, and removes them."""

import os
import re
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property

from pbsreset.errors import ResetFailed
from pbsreset.onhost.marks import user_name
from pbsreset.plugin import Mark, Session, Site, Workload
from pbsreset.schedulers.torque.cluster import Cluster
from pbsreset.schedulers.torque.onhost import daemons, jobs
from pbsreset.schedulers.torque.server import Server

_FINISHED, _ON_A_HOST = "C", ("R", "E", "S")
# Each deletion of another user's job sends mail, so a job gets this long before the next one.
_REPEAT_SECONDS = 5.0
# Each of a MoM's replies repeats all the earlier ones of that connection.
_CLEARED_AT_ONCE = 50
_CLEAR_SECONDS = 10.0
_MAY_NOT_PURGE = (
    "Torque keeps deleted jobs listed, and you may not purge them; run pbsreset as root, "
    'or have a manager run: qmgr -c "set server owner_purge = True"'
)

States = dict[str, str]


def array_of(job: str) -> str:
    """The array that a subjob belongs to. Any other job stands for itself."""
    return re.sub(r"\[\d+\]", "[]", job, count=1)


def newest_first(states: States) -> list[str]:
    """Jobs and whole arrays. A job that depends on another is newer, and so is not set off."""
    return sorted(set(map(array_of, states)), key=_number, reverse=True)


def _number(job: str) -> int:
    digits = re.match(r"\d+", job)
    return int(digits.group()) if digits else 0


class Removal:
    def __init__(self, session: Session, site: Site, server: Server, cluster: Cluster) -> None:
        self._session = session
        self._site = site
        self._server = server
        self._cluster = cluster
        self._home = cluster.installation.home
        self._sbin = cluster.installation.sbin
        self._user = session.request.user
        self._deleted_at: dict[str, float] = {}
        self._marks: dict[str, list[Mark]] = {}

    def workload(self) -> Workload:
        states = list(self._states().values())
        held = self._session.hosts.everywhere(jobs.held, self._home, self._user)
        return Workload(
            jobs=len(states) - states.count(_FINISHED),
            running=sum(state in _ON_A_HOST for state in states),
            history=states.count(_FINISHED),
            on_hosts=sum(map(len, held.values())),
            obstacle=_MAY_NOT_PURGE if states and self._would_stay_listed else None,
        )

    def marks(self) -> dict[str, list[Mark]]:
        self._marks = self._session.hosts.everywhere(jobs.marks, self._home)
        return self._marks

    def cancel(self) -> None:
        states = self._states()
        unfinished = {job: state for job, state in states.items() if state != _FINISHED}
        # Deleting an array only sends SIGTERM. SIGKILL follows if a subjob is deleted by itself.
        outliving = [
            job
            for job, state in unfinished.items()
            if state == "R" and job != array_of(job) and array_of(job) in self._deleted_at
        ]
        going = newest_first(unfinished)
        due = time.monotonic() - _REPEAT_SECONDS
        chosen = [job for job in going + outliving if self._deleted_at.get(job, due) <= due]
        self._server.delete(chosen)
        self._deleted_at |= dict.fromkeys(chosen, time.monotonic())
        if self._may_purge:
            self._server.purge(sorted(set(newest_first(states)) - set(going)))

    def force_cancel(self, kill: Callable[[], None]) -> None:
        if not self._may_purge:
            self.cancel()
        elif self._user is None:
            # A job whose dependency is purged is aborted, with mail.
            self._session.remember({"server": {"mail_domain": self._mail_domain}})
            self._server.assign("mail_domain", "never")
            self._server.purge(["all"])
        if self._may_purge:
            self._server.purge(newest_first(self._states()))
        cleared = self._clear_from_moms() if self._site.privileged else {}
        # Only now: the server would treat a job that died as one that ended, one at a time.
        kill()
        hosts = self._session.hosts
        if self._user is None:
            # An epilogue or a copy that was under way would now be nobody's.
            arguments = (self._home, self._sbin, ["pbs_mom"], self._session.deadline.remaining())
            hosts.each(daemons.kill_forks, dict.fromkeys(cleared, arguments))
        hosts.each(jobs.discard_output, {host: (self._home, ids) for host, ids in cleared.items()})

    def _clear_from_moms(self) -> dict[str, list[str]]:
        """Have the MoMs drop the jobs whose processes have been noted, and return those jobs.

        Left alone, a MoM would run epilogues, copy output, and report all the deaths at once,
        which uses up a small server's threads and stalls both daemons for 10 s.
        """
        marks = {host: [Mark(*row) for row in rows] for host, rows in self._marks.items()}
        hosts_of = Counter(mark.job for found in marks.values() for mark in found)
        # A job that is still starting, or that other MoMs take part in, has to end the usual way.
        chosen = {
            host: [
                mark.job
                for mark in found
                if mark.sessions and hosts_of[mark.job] == 1 and self._user in (None, mark.user)
            ]
            for host, found in marks.items()
        }
        cleared: dict[str, list[str]] = {}
        for host, ids in chosen.items():
            # A MoM that does not answer is repaired later, and ends its jobs the usual way.
            with suppress(ResetFailed):
                for start in range(0, len(ids), _CLEARED_AT_ONCE):
                    batch = ids[start : start + _CLEARED_AT_ONCE]
                    with self._session.deadline.limited(_CLEAR_SECONDS):
                        self._server.clear_from_mom(host, batch)
                    cleared.setdefault(host, []).extend(batch)
        return cleared

    @cached_property
    def _mail_domain(self) -> str | None:
        return self._server.attributes("mail_domain").get("mail_domain")

    @cached_property
    def _may_purge(self) -> bool:
        if self._site.privileged:
            return True
        about = self._server.attributes("owner_purge", "managers", "operators")
        staff = re.findall(r"([^,@]+)@", f"{about.get('managers')},{about.get('operators')}")
        return about.get("owner_purge") == "True" or user_name(os.geteuid()) in staff

    @cached_property
    def _would_stay_listed(self) -> bool:
        if self._may_purge:
            return False
        return self._server.attributes("keep_completed").get("keep_completed") != "0"

    def _states(self) -> States:
        """Of each job and subjob. An array is listed only if none of its subjobs is."""
        states = self._listed("")
        if not states or any("[" in job for job in states):
            arrays = self._listed("summarize_arrays").items()
            known = set(map(array_of, states))
            states |= {job: state for job, state in arrays if job not in known}
        return states

    def _listed(self, extend: str) -> States:
        listed = self._server.status("job", ["Job_Owner", "job_state"], extend=extend)
        return {
            job: about.get("job_state", "")
            for job, about in listed.items()
            if self._user in (None, about.get("Job_Owner", "").partition("@")[0])
        }

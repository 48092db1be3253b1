"""Asks the schedd and the collector, through HTCondor's own tools."""

import json
import os
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from pbsreset.errors import ResetFailed
from pbsreset.onhost.marks import user_name
from pbsreset.plugin import Refused, SchedulerError, Session, Site, Workload
from pbsreset.schedulers.htcondor.census import Census
from pbsreset.schedulers.htcondor.config import Config, host_of

if TYPE_CHECKING:
    from pbsreset.system.commands import Result

Ad = dict[str, Any]

RUNNING, REMOVED, COMPLETED, HELD, TRANSFERRING, SUSPENDED = range(2, 8)
# What condor_rm and its kin say, with exit code 1, if no job matched.
_NO_MATCH = ("Couldn't find", "Failed to set attribute")


def literal(text: str) -> str:
    """A ClassAd string."""
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'


def parse_ads(text: str) -> list[Ad]:
    """The tools print nothing at all for an empty list."""
    try:
        ads: list[Ad] = json.loads(text.strip() or "[]", strict=False)
    except ValueError:
        raise SchedulerError(f"HTCondor's answer is not JSON: {text[:200]!r}") from None
    return ads


def job_id(ad: Ad) -> str:
    return f"{ad['ClusterId']}.{ad['ProcId']}"


class Pool:
    def __init__(self, session: Session, config: Config, site: Site) -> None:
        self.session = session
        self.config = config
        self.site = site
        self.owner = user_name(config.owner) if os.geteuid() == 0 and config.owner else None
        """As whom root acts on a personal pool, which need not trust root."""
        # Every run asks for the other hosts, and straight afterwards for the jobs and the health.
        # So each of these answers serves once more, unless it is empty.
        self._unused_jobs: list[Ad] | None = None
        self._unused_ads: list[Ad] | None = None
        # The health is always asked for just after the jobs.
        self._schedd_has_answered = False

    def census(self) -> Census:
        return Census(self.config, self.session.request.user)

    def tool(self, name: str, *arguments: str, check: bool = True) -> "Result":
        program = os.path.join(self.config["BIN"], name)
        if not os.path.exists(program):
            program = os.path.join(self.config["SBIN"], name)
        return self.session.command(program, *arguments, user=self.owner, check=check)

    def require(self, daemon: str, census: Census | None = None) -> None:
        """A tool would take 20 s or more to give up on a frozen daemon."""
        visible = self.site.privileged and daemon in self.config.daemons
        if visible and (ailment := (census or self.census()).ailment(daemon)):
            raise SchedulerError(f"the {daemon.lower()} {ailment}")

    def jobs(self, constraint: str, *attributes: str, factories: bool = False) -> list[Ad]:
        """The jobs in scope that match."""
        options = ["-allusers", "-constraint", self._in_scope(constraint), "-json", "-attributes"]
        options.append(",".join(["ClusterId", "ProcId", *attributes]))
        self._schedd_has_answered = False
        ads = parse_ads(self.tool("condor_q", *["-factory"] * factories, *options).out)
        self._schedd_has_answered = True
        return ads

    def ping_schedd(self) -> None:
        """Raise unless the schedd has answered since the last ping, or does now."""
        if not self._schedd_has_answered:
            self.jobs("false")
        self._schedd_has_answered = False

    def act(self, tool: str, constraint: str, *arguments: str, everyone: bool = False) -> None:
        """Apply a tool to the jobs in scope that match, if there are any."""
        constraint = constraint if everyone else self._in_scope(constraint)
        result = self.tool(tool, "-constraint", constraint, *arguments, check=False)
        said = (result.err + result.out).strip()
        if result.code and not any(words in said for words in _NO_MATCH):
            raise SchedulerError(f"{tool} exited with {result.code}: {said}")

    def workload(self) -> Workload:
        ads, self._unused_jobs = self._unused_jobs, None
        census = self.census()
        self.require("SCHEDD", census)
        states = [ad.get("JobStatus") for ad in ads or self.jobs("true", "JobStatus")]
        starters = len(census.starters())
        # A factory makes jobs as room comes free, and may have none in the queue just now.
        factories = 0 if states or starters else len(self.jobs("true", factories=True))
        return Workload(
            jobs=len(states) - states.count(COMPLETED) + factories,
            running=sum(map(states.count, (RUNNING, TRANSFERRING, SUSPENDED))),
            history=states.count(COMPLETED),
            on_hosts=starters,
        )

    def advertised(self) -> list[Ad]:
        """What the collector knows."""
        ads, self._unused_ads = self._unused_ads, None
        self.require("COLLECTOR")
        return ads or parse_ads(
            self.tool("condor_status", "-any", "-json", "-attributes", "MyType,Machine,Name").out
        )

    def other_hosts(self) -> list[str]:
        names, self._unused_jobs, self._unused_ads = set(), None, None
        with suppress(ResetFailed):
            if self.config["COLLECTOR_HOST"]:
                self._unused_ads = self.advertised()
                names |= {str(ad["Machine"]) for ad in self._unused_ads if ad.get("Machine")}
        self._refuse_further_schedds(self._unused_ads or [])
        with suppress(ResetFailed):
            self.require("SCHEDD")
            # A job that flocked runs on a host of which our collector knows nothing.
            self._unused_jobs = self.jobs("true", "JobStatus", "RemoteHost")
            names |= {host_of(ad["RemoteHost"]) for ad in self._unused_jobs if ad.get("RemoteHost")}
        return sorted(name for name in names if not self.config.is_here(name))

    def _refuse_further_schedds(self, ads: list[Ad]) -> None:
        """Their jobs share this host's slots, and would not survive a wipe."""
        here = ("Scheduler", self.config["FULL_HOSTNAME"])
        names = sorted(ad["Name"] for ad in ads if (ad.get("MyType"), ad.get("Machine")) == here)
        if len(names) > 1:
            raise Refused(f"only one schedd can be reset, and this host has {', '.join(names)}")

    def _in_scope(self, constraint: str) -> str:
        user = self.session.request.user
        return constraint if user is None else f"Owner =?= {literal(user)} && ({constraint})"

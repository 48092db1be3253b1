"""HTCondor's pool: reads its settings, and asks the schedd and the collector."""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from pbsreset.plugin import (
    Costs,
    Job,
    Problem,
    ProblemKind,
    Refused,
    ResetFailed,
    SchedulerContext,
    SchedulerError,
    SiteFacts,
    TimedOut,
    Workload,
)
from pbsreset.schedulers.htcondor.onhost import jobs
from pbsreset.schedulers.htcondor.onhost.config import DUMP, Config
from pbsreset.schedulers.htcondor.onhost.jobs import JOB_VARIABLE
from pbsreset.schedulers.htcondor.onhost.layout import STARTER, CondorLayout, reconfigure
from pbsreset.toolkit.cluster import Cluster
from pbsreset.toolkit.machine import addresses, is_this_host
from pbsreset.toolkit.onhost import files, processes
from pbsreset.toolkit.onhost.census import Census

# Rough seconds, from removing a DAG with 100 running and 1,000 idle jobs, and from wipes.
_COSTS = Costs(cancel_running=0.03, cancel_queued=5e-4, force_queued=3e-4, restore=4, rebuild=4)
_SERVER_SETTINGS = ("SCHEDD_HOST", "COLLECTOR_HOST", "NEGOTIATOR_HOST")

Ad = dict[str, Any]

RUNNING, REMOVED, COMPLETED, HELD, TRANSFERRING, SUSPENDED = range(2, 8)
_STATE_WORDS = dict(
    enumerate(["idle", "running", "removed", "completed", "held", "transferring", "suspended"], 1)
)
# What condor_rm, condor_hold and the like print, with exit code 1, if no job matched.
_NO_MATCH = ("Couldn't find", "Failed to set attribute")
# Until the collector has these ads, no job is matched.
_ADS = {"schedd": "Scheduler", "startd": "Machine", "negotiator": "Negotiator"}
# Where a journal of release 1.0 has the environment of a master that was stopped.
_ENVIRONMENT = "htcondor-environment"
_TAG = "PbsresetTag"
_MASTER_VARIABLES = (
    "CONDOR_CONFIG=",
    "CONDOR_IDS=",
    "_CONDOR_",
    "PATH=",
    "LD_LIBRARY_PATH=",
    "TZ=",
)


def host_of(address: str) -> str:
    """The host in any of HTCondor's ways to name a daemon: name@host, host:port, <ip:port?...>."""
    host = address.lstrip("<").partition("?")[0].rstrip(">").rpartition("@")[2]
    if host.startswith("["):
        return host[1:].partition("]")[0]
    return (host.partition(":")[0] if host.count(":") == 1 else host).lower()


def site_facts(config: Config) -> SiteFacts:
    schedds = [name for name in config.daemons if config[name].endswith("/condor_schedd")]
    if len(schedds) > 1:
        raise Refused(f"only one schedd can be reset, and this host has {', '.join(schedds)}")
    if not schedds and not config["SCHEDD_HOST"]:
        raise Refused(
            "DAEMON_LIST has no SCHEDD; if this host should have the queue, put SCHEDD back "
            "(`condor_config_val -verbose DAEMON_LIST` names the file), "
            "or else run pbsreset on the host that has it"
        )
    servers = [host_of(address) for name in _SERVER_SETTINGS for address in config.words(name)]
    elsewhere = [host for host in servers if not is_here(config, host)]
    return SiteFacts(
        version=config["CONDOR_VERSION"],
        server=elsewhere[0] if elsewhere else config["FULL_HOSTNAME"],
        home=config.spool,
        server_is_here=not elsewhere,
        privileged=config.privileged,
        job_variable=JOB_VARIABLE,
        costs=_COSTS,
        wipe_keeps_files=True,
        failover="HAD" in config.daemons or bool(config["MASTER_HA_LIST"]),
    )


def is_here(config: Config, host: str) -> bool:
    # NETWORK_HOSTNAME lets this host claim any name, but a connection goes where the name leads.
    is_only_claimed = config["NETWORK_HOSTNAME"] and addresses(host)
    is_own_name = host.lower() == config["FULL_HOSTNAME"].lower() and not is_only_claimed
    return is_own_name or is_this_host(host)


def load_config(context: SchedulerContext) -> Config:
    tool = shutil.which("condor_config_val")
    if tool is None:
        raise Refused("cannot find condor_config_val; add HTCondor's bin folder to PATH")
    result = context.command(tool, *DUMP, check=False)
    if result.code:
        raise Refused(f"cannot read HTCondor's configuration: {(result.err or result.out).strip()}")
    try:
        return Config(result.out)
    except OSError as error:
        raise Refused(str(error)) from None


def tag_variables(config: Config, tag: str, environment: Mapping[str, str]) -> dict[str, str]:
    """condor_submit and the bindings add these attributes to a job, and DAGMan passes them on."""
    # Spell out the site's own. Where it has none, HTCondor expands $(SUBMIT_ATTRS) for ever.
    attributes = environment.get("_CONDOR_SUBMIT_ATTRS", config["SUBMIT_ATTRS"])
    return {
        "_CONDOR_SUBMIT_ATTRS": attributes if _TAG in attributes else f"{attributes} {_TAG}",
        f"_CONDOR_{_TAG}": literal(tag),
    }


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


def _for_the_master(entries: Iterable[str]) -> list[str]:
    """The variables to pass to the master, less a test run's tag, which would outlive that run."""
    return [one for one in entries if one.upper().startswith(_MASTER_VARIABLES) and _TAG not in one]


class Pool(Cluster[CondorLayout]):
    layout = CondorLayout
    server_daemons = ("schedd", "master")
    start_seconds = 60.0

    def __init__(self, context: SchedulerContext, config: Config) -> None:
        super().__init__(context)
        self.config = config
        # Reuse the answers from `other_hosts` once: the jobs and the health are asked for next.
        self._unused_jobs: list[Ad] | None = None
        self._unused_ads: list[Ad] | None = None
        self._schedd_has_answered = False
        self.queued_at: dict[int, object] = {}
        """The QDate of each cluster of jobs that the last look found."""
        self.foreign_hosts: set[str] = set()
        """Hosts of other pools to which our jobs have flocked. Their daemons are left alone."""

    def layout_arguments(self, host: str) -> Sequence[object] | None:
        ours = _for_the_master(map("=".join, os.environ.items()))
        environment = dict(one.split("=", 1) for one in self.context.fact(_ENVIRONMENT) or ours)
        if host == self.context.hosts.here:
            return self.config, environment, self.config.schedd
        if host in self.foreign_hosts:
            return None
        # Send another host only the paths of the programs and the configuration. Our other values
        # may be wrong there.
        there = {"PATH": f"{self.config['BIN']}:{self.config['SBIN']}:{os.defpath}"}
        there |= {name: environment[name] for name in environment.keys() & {"CONDOR_CONFIG"}}
        return None, there, self.config.schedd

    def serving_jobs(self, name: str) -> list[processes.Process]:
        """The starters or DAGMen of the jobs in scope."""
        scratch, user = self.here.scratch, self.context.request.user
        found = [(one, jobs.job_of(one, scratch)) for one in processes.scan() if one.name == name]
        return [
            process
            for process, job in found
            if job and user in (None, job.user) and not self.context.request.spares(job.id)
        ]

    def tool(self, name: str, *arguments: str, tolerated: Sequence[str] = ()) -> str:
        """Its output. A failure is raised, unless its message has one of the `tolerated` texts."""
        program, user = self.config.program(name), self.config.acting_user
        result = self.context.command(program, *arguments, user=user, check=False)
        said = (result.err + result.out).strip()
        if result.code and not any(words in said for words in tolerated):
            raise SchedulerError(f"{name} exited with {result.code}: {said}")
        return result.out

    def require(self, *daemons: str) -> None:
        """Fail at once if one is dead or frozen. A tool would take 20 s or more to give up."""
        for name, problem in Census(self.here).problems().items():
            if name in daemons:
                raise SchedulerError(f"the {name} is {problem}")

    def ping(self) -> None:
        self.require(*map(str.lower, self.config.daemons))
        self.jobs("false")

    def problems_seen_by_server(self) -> Iterator[Problem]:
        config, census, asked = self.config, Census(self.here), "schedd"
        try:
            if not self._schedd_has_answered:
                self.jobs("false")
            self._schedd_has_answered, asked = False, "startd"
            if census.problems():
                return
            if "STARTD" in config.daemons:
                address = files.text(config["STARTD_ADDRESS_FILE"]).partition("\n")[0]
                self.tool("condor_status", "-direct", address, "-limit", "1", "-af", "Name")
            asked = "collector"
            ads = self._kinds_and_hosts()
        except (SchedulerError, OSError) as error:
            yield self.passing(asked, f"does not answer: {error}")
            return
        for name in self._missing_from(ads):
            yield self.passing(name, "is not known to the collector")
        for host in sorted(set(self.context.hosts.others) - self.foreign_hosts):
            if host not in {machine for _, machine in ads}:
                yield self.passing(f"master on {host}", "is not known to the collector", "master")
        # Report a pool with no slots. Not if this host should run a startd, which was checked
        # above, nor if jobs may run in other pools.
        may_have_none = config["COLLECTOR_HOST"] and "STARTD" not in config.daemons
        if may_have_none and "Machine" not in dict(ads) and not self.dormant_hosts():
            message = "the collector knows of none, so no job can run; start a condor_startd"
            yield Problem("slots", message, passing=True, kind=ProblemKind.NO_NODE)

    def _kinds_and_hosts(self) -> set[tuple[Any, Any]]:
        return {(ad.get("MyType"), ad.get("Machine")) for ad in self.advertised()}

    def _missing_from(self, ads: set[tuple[Any, Any]]) -> list[str]:
        """The daemons of this host that the collector should know, and does not."""
        config, host = self.config, self.config["FULL_HOSTNAME"]
        due = [name for name in _ADS if name.upper() in config.daemons and config["COLLECTOR_HOST"]]
        return [name for name in due if (_ADS[name], host) not in ads]

    def _older_than_collector(self) -> set[str]:
        census = Census(self.here)
        started = {name: one.started for name in [*_ADS, "collector"] if (one := census.main(name))}
        return {name for name in started if started[name] < started.get("collector", 0)}

    def revive(self) -> list[str]:
        """Also have the daemons report to a restarted collector, which would take five minutes."""
        done = super().revive()
        if not (older := self._older_than_collector()):
            return done
        has_asked, self._unused_ads = False, None
        # What is still missing after that time is left to the health check.
        with suppress(TimedOut), self.context.deadline.limited(self.start_seconds):
            for _ in self.context.deadline.poll("the daemons to be known to the collector"):
                with suppress(SchedulerError):
                    if not older.intersection(self._missing_from(self._kinds_and_hosts())):
                        break
                    if not has_asked:
                        has_asked = True
                        self.everywhere(reconfigure)
                        done.append(
                            "reconfigured the daemons, so that they report to the collector"
                        )
        return done

    def after_start(self) -> None:
        """Wait for the negotiator's answer, which settings are read from next."""
        if "NEGOTIATOR" in self.config.daemons and "negotiator" not in self._older_than_collector():
            for _ in self.context.deadline.poll("the negotiator to be known to the collector"):
                with suppress(SchedulerError):
                    if any(ad.get("MyType") == "Negotiator" for ad in self.advertised()):
                        return

    def jobs(self, constraint: str, *attributes: str, factories: bool = False) -> list[Ad]:
        """The jobs in scope that match."""
        options = ["-allusers", "-constraint", self._in_scope(constraint), "-json", "-attributes"]
        options.append(",".join(["ClusterId", "ProcId", *attributes]))
        self._schedd_has_answered = False
        ads = parse_ads(self.tool("condor_q", *["-factory"] * factories, *options))
        self._schedd_has_answered = True
        return ads

    def act(self, tool: str, constraint: str, *arguments: str, everyone: bool = False) -> None:
        """Apply a tool to the jobs in scope that match, if there are any."""
        constraint = constraint if everyone else self._in_scope(constraint)
        self.tool(tool, "-constraint", constraint, *arguments, tolerated=_NO_MATCH)

    def workload(self) -> Workload:
        ads, self._unused_jobs = self._unused_jobs, None
        self.require("schedd")
        ads = ads or self.jobs("true", "JobStatus", "QDate")
        states = [ad.get("JobStatus") for ad in ads]
        starters = len(self.serving_jobs(STARTER))
        # With an empty queue, count the factories, which make jobs as room comes free.
        factories = [] if states or starters else self.jobs("true", "QDate", factories=True)
        self.queued_at = {ad["ClusterId"]: ad.get("QDate") for ad in [*ads, *factories]}
        return Workload(
            jobs=len(states) - states.count(COMPLETED) + len(factories),
            running=sum(map(states.count, (RUNNING, TRANSFERRING, SUSPENDED))),
            history=states.count(COMPLETED),
            on_hosts=starters,
        )

    def list_jobs(self) -> list[Job]:
        self.require("schedd")
        return [
            Job(
                job_id(ad),
                _STATE_WORDS.get(ad.get("JobStatus", 0), "unknown"),
                os.path.basename(str(ad.get("Cmd", ""))),
                str(ad.get("HoldReason", "")),
                str(ad.get("ExitCode", "")),
                ending=ad.get("JobStatus") == REMOVED,
                finished=ad.get("JobStatus") == COMPLETED,
                tagged_with=str(ad.get(_TAG, "")),
            )
            for ad in self.jobs("true", "JobStatus", "Cmd", "HoldReason", "ExitCode", _TAG)
        ]

    def advertised(self) -> list[Ad]:
        """What the collector knows."""
        ads, self._unused_ads = self._unused_ads, None
        if ads or not self.config["COLLECTOR_HOST"]:
            return ads or []
        self.require("collector")
        wanted = ("-json", "-attributes", "MyType,Machine,Name")
        return parse_ads(self.tool("condor_status", "-any", *wanted))

    def other_hosts(self) -> list[str]:
        names, self._unused_jobs, self._unused_ads = set(), None, None
        with suppress(ResetFailed):
            self._unused_ads = self.advertised()
            names |= {str(ad["Machine"]) for ad in self._unused_ads if ad.get("Machine")}
        self._refuse_further_schedds(self._unused_ads or [])
        with suppress(ResetFailed):
            self.require("schedd")
            # Add the jobs' hosts: our collector knows nothing of one that a job has flocked to.
            self._unused_jobs = self.jobs("true", "JobStatus", "QDate", "RemoteHost")
            busy = {host_of(ad["RemoteHost"]) for ad in self._unused_jobs if ad.get("RemoteHost")}
            self.foreign_hosts = {name for name in busy - names if not is_here(self.config, name)}
        return sorted(name for name in names | self.foreign_hosts if not is_here(self.config, name))

    def dormant_hosts(self) -> list[str]:
        """The machines that the collector keeps as absent, and the pools that take our overflow."""
        names = set(map(host_of, self.config.words("FLOCK_COLLECTOR_HOSTS")))
        if self.config["ABSENT_REQUIREMENTS"]:
            with suppress(ResetFailed):
                self.require("collector")
                names |= set(self.tool("condor_status", "-absent", "-af", "Machine").split())
        return sorted(name for name in names if not is_here(self.config, name))

    def _refuse_further_schedds(self, ads: list[Ad]) -> None:
        """Refuse, since their jobs share this host's slots and would not survive a wipe."""
        here = ("Scheduler", self.config["FULL_HOSTNAME"])
        names = sorted(ad["Name"] for ad in ads if (ad.get("MyType"), ad.get("Machine")) == here)
        if len(names) > 1:
            raise Refused(f"only one schedd can be reset, and this host has {', '.join(names)}")

    def _in_scope(self, constraint: str) -> str:
        request, conditions = self.context.request, [f"({constraint})"]
        if request.user is not None:
            conditions.append(f"Owner =?= {literal(request.user)}")
        if spared := ",".join(filter(str.isdecimal, request.spared)):
            conditions.append(f"!member(ClusterId, {{{spared}}})")
        if request.chosen is not None:
            chosen = ",".join(filter(str.isdecimal, request.chosen))
            conditions.append(f"member(ClusterId, {{{chosen}}})")
        return " && ".join(conditions)

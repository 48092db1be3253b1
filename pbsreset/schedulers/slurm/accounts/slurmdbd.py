"""Asks slurmdbd, and changes what it holds for this cluster, through sacctmgr and sacct."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import NamedTuple, Protocol

from pbsreset.plugin import (
    Configuration,
    Problem,
    ProblemKind,
    ResetFailed,
    SchedulerContext,
    SiteFacts,
    TimedOut,
)
from pbsreset.schedulers.slurm.accounts import orders, sections
from pbsreset.schedulers.slurm.accounts.sections import ASSOCIATION, KINDS, QOS, USER
from pbsreset.schedulers.slurm.commands import Commands
from pbsreset.schedulers.slurm.database import OwnDatabase
from pbsreset.schedulers.slurm.onhost.ages import Traces
from pbsreset.schedulers.slurm.onhost.conf import Conf
from pbsreset.schedulers.slurm.onhost.layout import SlurmLayout
from pbsreset.schedulers.slurm.onhost.slurmdbd import NAME, SlurmdbdLayout
from pbsreset.toolkit import machine
from pbsreset.toolkit.configuration import of_kind
from pbsreset.toolkit.onhost import daemon_control

# sacctmgr itself would wait a quarter of an hour for a slurmdbd that hangs.
_ANSWER_SECONDS, _READING_SECONDS = 15.0, 60.0
# slurmctld reports a job's end, and itself, within this time.
_REPORT_SECONDS = 20.0
# One change can make another necessary, since a QOS list passes on to the associations below.
_MOST_ROUNDS = 4
# The bits above these name a federation's cluster.
_JOB_NUMBER_BITS = (1 << 26) - 1
_JOBS_AT_ONCE, _RECENT_JOBS = 1000, 20_000


class _Record(NamedTuple):
    number: int
    submitted: int
    has_ended: bool


class AccountedCluster(Protocol):
    """The part of SlurmCluster that is needed to find and query its slurmdbd."""

    context: SchedulerContext
    conf: Conf
    commands: Commands
    site: SiteFacts
    own_database: OwnDatabase | None

    @property
    def here(self) -> SlurmLayout: ...

    @property
    def keeps_history(self) -> bool: ...

    def ask(self, name: str, *words: str) -> str: ...


class Slurmdbd:
    def __init__(self, cluster: AccountedCluster) -> None:
        self._cluster, self._context = cluster, cluster.context
        self.is_same_as_in_baseline = True
        """False if a return to a baseline will change which database, or cluster, is meant."""
        self._has_answered = False
        self._only_ours: set[str] = set()
        """What only this cluster used when the return to the baseline began."""
        self._shared: set[str] = set()
        """The accounts, users and QOS that another cluster uses, or may use."""
        self._all: Configuration | None = None
        """The last reading, unless a command has changed something since."""

    @property
    def _name(self) -> str:
        if not (name := self._cluster.conf["ClusterName"].lower()):
            raise ResetFailed(f"{self._cluster.conf.path} has no ClusterName")
        return name

    def _sacctmgr(self, *words: str) -> str:
        return self._cluster.commands.run("sacctmgr", "--immediate", "-nP", *words)

    def _query_in_parallel(self, queries: list[list[str]]) -> list[str]:
        """Run several sacctmgr queries at once, since each mostly waits for the network."""
        commands = self._cluster.commands
        commands.require_files()
        lines = [[commands.path("sacctmgr"), "-nP", *words] for words in queries]
        with self._context.deadline.limited(_READING_SECONDS):
            return [one.out for one in self._context.query_all(lines, commands.environment)]

    def _layout(self) -> SlurmdbdLayout | None:
        """None unless it is this host's, and ours to start. A private one is in Slurm's layout."""
        cluster = self._cluster
        if cluster.keeps_history and cluster.site.privileged:
            with suppress(OSError):
                if machine.is_this_host(cluster.conf["AccountingStorageHost"] or "localhost"):
                    return SlurmdbdLayout(cluster.here, f"{cluster.commands.prefix}/sbin")
        return None

    def _seen_here(self) -> list[Problem]:
        layout = self._layout()
        return [
            Problem(one.part, one.message, tuple(one.log), kind=ProblemKind(one.kind))
            for one in (daemon_control.problems(layout) if layout else ())
            if one.daemon == NAME
        ]

    def problems(self) -> list[Problem]:
        """Ask slurmdbd only until it has answered once, since a query takes as long as a reset."""
        if self._has_answered:
            return []
        seen = self._seen_here()
        if any(problem.kind is ProblemKind.FROZEN for problem in seen):
            return seen
        try:
            with self._context.deadline.limited(_ANSWER_SECONDS):
                self._sacctmgr("show", "cluster", self._name, "format=Cluster")
        except ResetFailed as error:
            layout, host = self._layout(), self._cluster.conf["AccountingStorageHost"]
            log = daemon_control.log_tail(layout, NAME) if layout else []
            why = f"no answer from {host or 'localhost'}; it or its database may be down ({error})"
            return seen or [Problem(NAME, why, tuple(log), passing=True)]
        self._has_answered = True
        return []

    def repair(self) -> list[str]:
        """Start or wake it, and wait for its answer. Its database is left to its owner."""
        layout, deadline = self._layout(), self._context.deadline
        # Start none if slurmdbd answers although no process is visible, as from another container.
        if not (layout and self._seen_here() and self.problems()):
            return []
        done = daemon_control.revive(layout, deadline.allowance(_ANSWER_SECONDS)).done
        with suppress(TimedOut), deadline.limited(_ANSWER_SECONDS):
            for _ in deadline.poll(NAME):
                if not self.problems():
                    break
        return [f"{line} on {self._context.hosts.here}" for line in done]

    def obstacle(self) -> Problem | None:
        """A problem that neither a repair nor the baseline's files can be expected to cure."""
        may_be_cured = not self.is_same_as_in_baseline or self._seen_here()
        return None if may_be_cured else next(iter(self.problems()), None)

    def read(self, afresh: bool = True) -> Configuration:
        """Without the accounts, users and QOS that only other clusters use."""
        if afresh or self._all is None:
            self._all = self._read()
        used = _used(self._all)
        return {
            section: values
            for section, values in self._all.items()
            if section in used or section not in self._shared
        }

    def _read(self) -> Configuration:
        if not self._has_answered and self._seen_here() and (problems := self.problems()):
            raise ResetFailed(problems[0].message)
        database = self._cluster.site.privileged and self._cluster.own_database
        queries = list(map(sections.query, KINDS))
        ask = partial(self._query_in_parallel, queries)
        answers = database.cached_answers(str(queries), ask) if database else ask()
        self._has_answered, rows = True, sections.parse(dict(zip(KINDS, answers)), self._name)
        self._shared = set(rows.used_elsewhere)
        for section in of_kind(rows.ours, QOS):
            if section in rows.used_elsewhere:
                self._shared |= sections.named_by(section, rows.ours[section])
        unused = rows.ours.keys() - _used(rows.ours) - self._shared
        # A cluster that runs may use a QOS in a partition, where we cannot see it.
        if unused and rows.other_clusters:
            listed = ",".join(sorted(rows.other_clusters))
            if self._sacctmgr("show", "cluster", listed, "format=ControlHost").strip():
                self._shared |= unused - self._only_ours
        return rows.ours

    def expected(self, wanted: Configuration, present: Configuration) -> Configuration:
        """The wanted sections, with what another cluster shares as it is now."""
        found = {section: wanted[section] for section in of_kind(wanted, *KINDS)}
        rows = self._all or {}
        # Deleting an association can leave a user with no default account. No command unsets it.
        for section in of_kind(found, USER):
            default = rows.get(section, {}).get("DefaultAccount")
            if default and sections.association(default) in found:
                found[section] = {"DefaultAccount": default} | found[section]
        for section in sorted(self._shared & rows.keys()):
            values = dict(rows[section])
            if section in found:
                # Each cluster has its own default account for a user.
                values.pop("DefaultAccount", None)
                values |= {k: one for k, one in found[section].items() if k == "DefaultAccount"}
                if values != found[section]:
                    self._context.warn(f"{section} differs, but another cluster may use it")
            if section in present or (section in found and section in _used(found)):
                found[section] = values
            else:
                found.pop(section, None)
        return found

    def put_back(self, wanted: Configuration, with_removals: bool) -> list[str]:
        """Returns the complaints of the last round. The caller verifies the result."""
        self._only_ours |= self.read(afresh=False).keys() - self._shared
        complaints: list[str] = []
        for _ in range(_MOST_ROUNDS):
            present = self.read(afresh=False)
            due = self.expected(wanted, present)
            if added := list(orders.additions(due, self._all or {}, self._name)):
                complaints = self._send(added)
                present = self.read(afresh=False)
                due = self.expected(wanted, present)
            rest = list(orders.changes(due, present, self._name))
            rest += orders.removals(due, present, self._name) if with_removals else []
            if not (added or rest):
                return []
            complaints = (complaints if added else []) + self._send(rest)
        return complaints

    def _send(self, planned: Iterable[list[str]]) -> list[str]:
        complaints = []
        for words in planned:
            self._all = None
            for _ in self._while_slurmctld_reports():
                try:
                    self._sacctmgr(*words)
                except TimedOut:
                    raise
                except ResetFailed as error:
                    complaints.append(str(error))
                    # It may not have heard yet that the jobs of this association have ended.
                    if re.search(r"Job\(s\) active|has jobs running", str(error)):
                        continue
                break
        return list(dict.fromkeys(complaints))

    def _while_slurmctld_reports(self) -> Iterator[None]:
        for waited in self._context.deadline.poll("slurmdbd to hear from slurmctld"):
            yield
            if waited > _REPORT_SECONDS:
                return

    def highest_job(self) -> int:
        """The highest job id that the database has for this cluster, or 0."""
        found, highest = self._sacct("--starttime=1970-01-03", "--endtime=now"), 0
        while True:
            highest = max([highest, *(job.number for job in found)])
            found = self._numbered(highest + 1)
            if not any(job.number > highest for job in found):
                return highest

    def unfinished_jobs(self, next_job: int) -> dict[str, int]:
        """When each job was submitted that has no end in the database. It needs no slurmctld.

        Those that were never eligible are looked for only among the numbers near `next_job`, since
        a site may have used millions.
        """
        records = self._sacct("--starttime=now", "--endtime=now")
        for first in range(max(1, next_job - _RECENT_JOBS), next_job + 2, _JOBS_AT_ONCE):
            records += self._numbered(first)
        # Sorted so that a number that was used twice gets its earlier time.
        rows = sorted(records, reverse=True)
        return {str(job.number): job.submitted for job in rows if not job.has_ended}

    def _numbered(self, first: int) -> list[_Record]:
        """sacct lists a job that was never eligible, such as a held one, only if it is named."""
        return self._sacct(f"--jobs={','.join(map(str, range(first, first + _JOBS_AT_ONCE)))}")

    def _sacct(self, *selection: str) -> list[_Record]:
        options = "--allusers", "--allocations", "--duplicates", "--noheader", "--parsable2"
        form = "--format=JobIDRaw,Submit,End"
        listed = self._cluster.commands.run(
            "sacct", *options, form, *selection, f"--clusters={self._name}"
        )
        return [
            _Record(int(job) & _JOB_NUMBER_BITS, int(submitted or 0), bool(end))
            for job, submitted, end in re.findall(r"^(\d+)[^|]*\|(\d*)[^|]*\|(\d*)", listed, re.M)
        ]

    def await_records(self) -> None:
        """Wait until slurmctld's queue of records for slurmdbd is empty."""
        for _ in self._context.deadline.poll("slurmdbd to take slurmctld's records"):
            if not re.search(r"DBD Agent queue size: *[1-9]", self._cluster.ask("sdiag")):
                return

    def await_records_briefly(self) -> None:
        """Wait a while for slurmctld's records, or sacct could still show a job as running."""
        if not self.problems():
            with suppress(TimedOut), self._context.deadline.limited(_REPORT_SECONDS):
                self.await_records()

    def end_runaways(self, dropped: Traces) -> None:
        """End the records of the jobs that were dropped before slurmdbd had heard of their end.

        sacctmgr ends all of a cluster's runaway jobs or none, and older ones are not ours to alter.
        So beside those, slurmctld has ended its jobs first. What is left was lost in a crash, or
        dropped because the older ones could not be seen.
        """
        runaways = self._runaways()
        older = dropped.strangers(runaways)
        if not (count := len(runaways) - len(older)):
            return
        unheard = f"slurmdbd had not heard of the end of {count:,} of the jobs"
        if older:
            self._context.warn(
                f"{unheard}; `sacctmgr show runawayjobs` ends them, but would also alter the "
                f"records of {len(older):,} from before this reset, such as job {older[0]}"
            )
            return
        self._sacctmgr("show", "runawayjobs", self._name)
        self._context.warn(f"{unheard}, so sacct shows them as completed")

    def _runaways(self) -> dict[str, int]:
        """When each job was submitted that has no end in the database, and that slurmctld lacks."""
        cause, commands = "", self._cluster.commands
        self.await_records_briefly()
        # This is refused until the restarted slurmctld has registered.
        for _ in self._while_slurmctld_reports():
            try:
                said = self._context.command(
                    *(commands.path("sacctmgr"), "-nP", "show", "runawayjobs", self._name),
                    "format=ID,Submit",
                    # It offers to end them.
                    stdin="N\n",
                    environment=commands.environment | {"SLURM_TIME_FORMAT": "%s"},
                )
            except TimedOut:
                raise
            except ResetFailed as error:
                cause = str(error)
                continue
            # Sorted so that a number that was used twice gets its earlier time.
            rows = re.findall(r"^(\d+)\|(\d*)", said.out, re.M)
            return dict(sorted(((job, int(moment or 0)) for job, moment in rows), reverse=True))
        raise ResetFailed(f"slurmdbd still lists the dropped jobs as running: {cause}")


def _used(configuration: Configuration) -> set[str]:
    """This cluster's associations, and what they name."""
    found = set(of_kind(configuration, ASSOCIATION))
    for _ in ("the associations", "their accounts and QOS"):
        for section in found & configuration.keys():
            found |= sections.named_by(section, configuration[section])
    return found

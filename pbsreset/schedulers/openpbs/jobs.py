"""OpenPBS's jobs: pauses what starts them, removes them, and runs the canary.

Removal takes care not to crash the server, and not to send a mail for each job.
"""

from __future__ import annotations

import os
import pwd
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress

from pbsreset.plugin import (
    Mark,
    Refused,
    ResetFailed,
    SchedulerError,
    Settings,
    SiteFacts,
    TimedOut,
    Workload,
)
from pbsreset.schedulers.openpbs import datastore, nodes, restarts
from pbsreset.schedulers.openpbs.cluster import STOPPED, PbsCluster
from pbsreset.schedulers.openpbs.inventory import Group, Inventory
from pbsreset.schedulers.openpbs.onhost import conf, jobs, scripts
from pbsreset.schedulers.openpbs.server import FORCE, Server
from pbsreset.schedulers.pbs_family.server import Objects
from pbsreset.toolkit.canary import PROOF, CanaryJob
from pbsreset.toolkit.onhost.census import Census
from pbsreset.toolkit.scheduler import ConfigurableScheduler
from pbsreset.toolkit.worker import Rejected

# Each delete signals the job again, so one that was accepted is repeated only after this long.
_RESIGNAL_SECONDS = 20.0
# The longest wait for a MoM to receive a job, and again to start it. A hook may hold it up.
_STARTING_SECONDS = 5.0
# Also unset the duration: 0 means no history, and a short one can end at any moment.
_LASTING_HISTORY = {"job_history_enable": "True", "job_history_duration": None}
# The counts from which each shortcut saves time (docs/benchmark.md): commits for turning off the
# datastore's fsync, waiting jobs for deleting in lists, and running jobs for restarting the MoMs.
_UNSYNCED_FROM = 200
_LISTS_FROM = 500
_MOM_RESTART_FROM = 400
# A running job is saved as it changes state, and then deleted: each is a commit.
_RUNNING_COMMITS = 2
# This many running jobs can be deleted in the second that a new MoM takes to greet the server.
_MOST_BEFORE_GREETING = 1500

_PERIODIC = {"periodic", "exechost_periodic"}
# A hook that also takes part in ending a job has to stay on.
_AT_JOB_END = {"execjob_preterm", "execjob_epilogue", "execjob_end", "jobobit"}

Refusals = dict[str, int]
"""PBS's error number for each name. Most are routine: what they leave shows in the next look."""

_NOT_PERMITTED = 15007
_IDS_PER_REQUEST = 1000
# Connect as at most this many owners. Root deletes the jobs of the rest.
_MOST_OWNERS = 16

# With -f, qsub leaves no background process. With block, it passes on the job's exit status.
_OPTIONS = ["-f", "-W", "block=true", "-m", "n", "-o", "/dev/null", "-e", "/dev/null"]
_FORCE_AFTER_SECONDS = 5.0


class PbsJobs(ConfigurableScheduler):
    """The half of the plugin that deals with jobs. Its subclass in scheduler.py adds the rest."""

    cluster: PbsCluster

    def __init__(self, cluster: PbsCluster, site: SiteFacts, shortcuts: bool) -> None:
        """`shortcuts` allows what goes around PBS's documented interfaces."""
        super().__init__(site, cluster)
        self._server, self._shortcuts = cluster.server, shortcuts
        self._inventory = Inventory(cluster, site)
        self._delete = Deleter(cluster)
        self._signal_after: dict[str, float] = {}
        self._missing: set[str] = set()
        self._is_paused = False

    def close(self) -> None:
        self._delete.close()
        super().close()

    def look(self) -> Workload:
        return self._inventory.workload()

    def job_marks(self) -> dict[str, list[Mark]]:
        found = self._inventory.marks()
        has_scripts = any(one.processes for marks in found.values() for one in marks)
        # Note the nodes before such a hook is killed. It may have been disabled in mid-run.
        if self._is_paused and has_scripts:
            with suppress(SchedulerError):
                if any(self.cluster.everywhere(scripts.runs_starting_hook).values()):
                    nodes.remember_for_kill(self.cluster, hook_is_running=True)
        return found

    def pause(self) -> None:
        pause_scheduling(self.cluster)
        self._is_paused = True

    def resume(self, earlier: Settings) -> None:
        self._is_paused = False
        restore_settings(self.cluster, earlier)

    def cancel(self) -> None:
        if not (groups := self._inventory.groups()):
            self._discard_half_received()
        # Delete waiting jobs first, or the end of a running one would release its dependents.
        for group in filter(lambda group: not group.on_a_host, groups):
            self._delete.singly(group.owner, group.ids, "deletehist")
        if not any(group.on_a_host for group in groups):
            self._delete_reservations()
            return
        if self._signal_after:
            self._wake_moms()
        # Force-delete only jobs that were missing on their MoM at two polls in a row. An ordinary
        # delete of such a job hangs.
        missed_before, self._missing = self._missing, self._inventory.missing_on_hosts(groups)
        if lost := sorted(self._missing & missed_before):
            self._await_starts(groups)
            self._delete.singly("root", lost, FORCE)
        due = any(self._to_signal(group) for group in groups if group.plainly_running)
        if due and (self.site.privileged or not self._differing(_LASTING_HISTORY)):
            # Delete running jobs in lists: singly, each would wait for its MoM's answer.
            with self._jobs_cannot_vanish():
                groups = self._inventory.groups()
                for group in filter(lambda group: group.plainly_running, groups):
                    self._signal(group, self._delete.together, "")
            groups = [group for group in groups if not group.plainly_running]
        for group in filter(lambda group: group.on_a_host, groups):
            self._signal(group, self._delete.singly, "deletehist")

    def force_cancel(self, kill: Callable[[], None]) -> None:
        if self.context.request.spares_jobs:
            # Kill, then delete the ordinary way, since mail can only be silenced for all users.
            kill()
            asked_before = set(self._signal_after)
            self.cancel()
            for group in self._inventory.groups() if asked_before else []:
                self._delete.singly(group.owner, list(asked_before & set(group.ids)), FORCE)
            return
        with ExitStack() as stack:
            if in_lists := self._inventory.waiting() >= _LISTS_FROM:
                stack.enter_context(self._jobs_cannot_vanish())
            groups = self._inventory.groups()
            commits = sum(
                len(one.ids) * (_RUNNING_COMMITS if one.on_a_host else 1) for one in groups
            )
            if self._shortcuts and commits >= _UNSYNCED_FROM:
                stack.enter_context(datastore.unsynced_commits(self.cluster))
            if groups:
                stack.enter_context(self._without_mail(groups))
            else:
                self._discard_half_received()
            # Delete dependent jobs first. With history on, forcing out a job that holds back a
            # runone group crashes the server.
            self._force_waiting([group for group in groups if group.awaits_another], in_lists)
            self._force_off_hosts([group for group in groups if group.on_a_host], kill)
            rest = [group for group in groups if not (group.on_a_host or group.awaits_another)]
            self._force_waiting(rest, in_lists)
        self._delete_reservations()

    def release_clients(self) -> None:
        """Force out the jobs that a qsub waits for. It would wait for ever for a dropped one."""
        if ids := list(self._server.blocking_jobs()):
            with self._without_mail([]):
                self._delete.singly("root", ids, FORCE)

    def drop_records(self) -> list[str]:
        """Replace the MoMs with empty ones, unless they also hold jobs that are out of scope."""
        held = self.context.hosts.everywhere(jobs.held, None)
        records = [f"{job} on {host}" for host in held for job in held[host]]
        if not records or len(records) > self.look().on_hosts:
            return []
        kept = f"a record of job {', '.join(records[:5])}"
        unread = restarts.unread_files(self.cluster, "pbs_mom")
        if risk := unread[0] if unread else restarts.lost_vnode(self.cluster):
            raise ResetFailed(
                f"pbs_mom keeps {kept} until it is restarted, but {risk}\n"
                "  --strategy purge restarts it all the same"
            )
        self._stop_moms(kill=lambda: None)
        with self.cluster.starting_empty_moms():
            return [f"restarted pbs_mom, which kept {kept}"]

    def _discard_half_received(self) -> None:
        """Call it once the server has no job, since only then does `look` count these."""
        if not self.context.request.spares_jobs:
            self.context.hosts.everywhere(jobs.discard_half_received)

    def _force_waiting(self, groups: list[Group], in_lists: bool) -> None:
        for group in groups:
            together = in_lists and group.plainly_waiting
            delete = self._delete.together if together else self._delete.singly
            delete(group.owner, group.ids, "forcedeletehist")

    def _force_off_hosts(self, active: list[Group], kill: Callable[[], None]) -> None:
        running = sum(len(group.ids) * max(1, group.subjobs_running) for group in active)
        if running < _MOM_RESTART_FROM or not self._may_restart_moms():
            kill()
            self._await_starts(active)
            # Delete as root, since only a manager's forced delete does not wait for the MoM.
            self._delete.singly("root", [job for group in active for job in group.ids], FORCE)
            return
        # Replace the MoMs with empty ones: a live one scans every process for each job that ends.
        self._stop_moms(kill)
        # List the jobs again, since a scheduling cycle may have started more.
        active = [group for group in self._inventory.groups() if group.on_a_host]
        # Leave only running jobs for while the MoMs start. If a MoM greets early, the server
        # just drops those, but would keep asking it about any other job for a minute.
        last = [one for one in active if one.known_to_run and running <= _MOST_BEFORE_GREETING]
        self._force_as_owners([group for group in active if group not in last])
        with self.cluster.starting_empty_moms():
            self._force_as_owners(last)

    def _await_starts(self, groups: list[Group]) -> None:
        """Let the MoMs finish starting the jobs that had no session at the last look.

        If such a job is forced out, it may reach its MoM only after the reset. Or the MoM's fork
        that starts it goes on, and makes a node file and output files that nothing removes.
        """
        if not (starting := self._inventory.not_started(groups)):
            return
        deadline = self.context.deadline
        # A MoM takes requests in order. Once it answers the signal, it has forked to start the job.
        with suppress(TimedOut), deadline.limited(deadline.allowance(_STARTING_SECONDS)):
            self._send_signal_0(starting)
        self.cluster.everywhere(scripts.await_moms_forks, deadline.allowance(_STARTING_SECONDS))

    def _may_restart_moms(self) -> bool:
        if not self._shortcuts:
            return False
        try:
            self.cluster.check_restart(["pbs_mom"])
        except Refused:
            return False
        if self.context.hosts.uninspected:
            return False
        if risks := restarts.find_restart_risk(self.cluster, "pbs_mom"):
            self.context.warn(f"did not restart pbs_mom: {risks[0]}")
        return not risks

    def _stop_moms(self, kill: Callable[[], None]) -> None:
        nodes.remember_for_restart(self.cluster)
        self.cluster.stop_moms(kill)

    def _force_as_owners(self, groups: list[Group]) -> None:
        for group in groups:
            self._delete.singly(group.owner, group.ids, FORCE)

    def _delete_reservations(self) -> None:
        """Call it once their jobs have gone, or the server takes 30 seconds to look again."""
        for name, owner in self._inventory.reservations().items():
            self._delete.singly(owner, [name], "", "reservation")

    def _wake_moms(self) -> None:
        """Send signal 0 to jobs with no process left, or their MoM takes 10 s to notice."""
        self._send_signal_0(self._inventory.without_processes())

    def _send_signal_0(self, ids: list[str]) -> None:
        for job in ids:
            with suppress(Rejected):
                self._server.request(f"signal job {job}", "signal", job, "0")

    def _to_signal(self, group: Group) -> list[str]:
        due = [job for job in group.ids if self._signal_after.get(job, 0) < time.monotonic()]
        missing = set(map(jobs.number, self._missing))
        return [job for job in due if jobs.number(job) not in missing]

    def _signal(
        self, group: Group, delete: Callable[[str, list[str], str], Refusals], extend: str
    ) -> None:
        ids = self._to_signal(group)
        accepted = set(ids) - delete(group.owner, ids, extend).keys()
        self._signal_after |= dict.fromkeys(accepted, time.monotonic() + _RESIGNAL_SECONDS)

    def _jobs_cannot_vanish(self) -> AbstractContextManager[None]:
        """Switch history on, so that a job that ends after it was listed still exists."""
        return self._changed(_LASTING_HISTORY)

    def _without_mail(self, groups: list[Group]) -> AbstractContextManager[None]:
        # List all attributes, since asking for one that a release lacks is an error.
        if "mailer" in self._server.attributes():
            return self._changed({"mailer": "/bin/true"})
        if any(group.on_a_host and group.owner != "root" for group in groups):
            self.context.warn("this PBS has no `mailer` to switch off, so owners may get mail")
        return nullcontext()

    def _differing(self, wanted: Mapping[str, str | None]) -> dict[str, str | None]:
        """The present value of each of these server attributes that has another."""
        present = self._server.attributes(*wanted)
        return {name: present.get(name) for name in wanted if present.get(name) != wanted[name]}

    @contextmanager
    def _changed(self, wanted: Mapping[str, str | None]) -> Iterator[None]:
        """If the block fails, the core puts the values back from the journal."""
        if earlier := self._differing(wanted):
            self.context.remember({"server": earlier})
        self._server.assign("server", {name: wanted[name] for name in earlier})
        yield
        self._server.assign("server", earlier)


def pause_scheduling(cluster: PbsCluster) -> None:
    context, server = cluster.context, cluster.server
    enabled = {
        name: hook for name, hook in server.status("hook").items() if hook.get("enabled") == "true"
    }
    if any("offline_vnodes" in hook.get("fail_action", "") for hook in enabled.values()):
        nodes.remember_for_kill(cluster)
    hooks = [
        name
        for name, hook in enabled.items()
        if (events := set(hook.get("event", "").split(","))) & _PERIODIC
        and not events & _AT_JOB_END
    ]
    scheduling = server.status("sched", attributes=["scheduling"])
    earlier: Settings = {f"hook {name}": {"enabled": "true"} for name in hooks}
    for name, values in scheduling.items():
        earlier[f"sched {name}"] = {"scheduling": values.get("scheduling", "False")}
    is_on = scheduling.get("default", {}).get("scheduling") == "True"
    if is_on and server.attribute("scheduling") == "False":
        # Unset it afterwards, which means on. Setting it would switch the server's copy on too.
        earlier["sched default"] = {"scheduling": None}
    context.remember(earlier)
    for name in hooks:
        server.assign(f"hook {name}", {"enabled": "false"})
    if not context.request.spares_jobs and (hooks or scripts.hook_runs(Census(cluster.here))):
        cluster.everywhere(scripts.kill_hook_runs, hooks, context.deadline.remaining())
        # Look again, since a hook may have turned scheduling on just before it was killed.
        scheduling = server.status("sched", attributes=["scheduling"])
    for name, values in scheduling.items():
        if values.get("scheduling") == "True":
            server.assign(f"sched {name}", {"scheduling": "False"})


def restore_settings(cluster: PbsCluster, earlier: Settings) -> None:
    server = cluster.server
    if STOPPED in earlier:
        cluster.revive()
    nodes.put_back(cluster, earlier.get(nodes.SECTION, {}))
    # Put scheduling back last, so that the first cycle finds everything else as it was.
    for section in sorted(
        earlier.keys() - {STOPPED, nodes.SECTION}, key=lambda one: (one.startswith("sched "), one)
    ):
        (kind, _, name), values = section.partition(" "), earlier[section]
        if kind == datastore.SECTION:
            datastore.write_settings(cluster, values[datastore.SETTINGS_FILE] or "")
            continue
        # Skip a switch that is right already: setting it would overwrite the server's copy.
        if kind == "sched" and values == server.status(kind, "", ["scheduling"]).get(name):
            continue
        try:
            server.assign(section, values)
        except Rejected:
            # Skip a deleted object, and a value that took effect despite the error, as
            # enabling a periodic hook with no script does.
            present = server.attributes() if kind == "server" else server.status(kind).get(name)
            if present is not None and any(present.get(key) != values[key] for key in values):
                raise


class Deleter:
    def __init__(self, cluster: PbsCluster) -> None:
        self._context, self._server = cluster.context, cluster.server
        self._server_problem = cluster.server_problem
        self._owners: dict[str, Server] = {}

    def close(self) -> None:
        for connection in set(self._owners.values()) - {self._server}:
            connection.close()

    def singly(self, owner: str, names: list[str], extend: str, kind: str = "job") -> Refusals:
        refusals: Refusals = {}
        for batch in self._batches(names):
            refusals |= self._as(owner).delete(batch, extend, kind)
        return self._retry_as_root(owner, refusals, extend, kind)

    def together(self, owner: str, ids: list[str], extend: str) -> Refusals:
        """Delete the jobs in lists.

        The caller must ensure that they exist: the server crashes if a list's last job does not.
        """
        refusals: Refusals = {}
        for batch in self._batches(ids):
            refusals |= self._as(owner).request("delete jobs", "delete_list", batch, extend)
        return self._retry_as_root(owner, refusals, extend, "job")

    def _retry_as_root(self, owner: str, refusals: Refusals, extend: str, kind: str) -> Refusals:
        denied = [name for name, code in refusals.items() if code == _NOT_PERMITTED]
        if not denied or self._as(owner) is self._server:
            return refusals
        others = {name: code for name, code in refusals.items() if code != _NOT_PERMITTED}
        return others | self.singly("root", denied, extend, kind)

    def _batches(self, names: list[str]) -> Iterator[list[str]]:
        began = time.monotonic()
        for start in range(0, len(names), _IDS_PER_REQUEST):
            seconds_left = (time.monotonic() - began) / start * (len(names) - start) if start else 0
            if self._context.should_give_way(seconds_left):
                return
            self._context.progress(f"deleting: {start:,} of {len(names):,} done")
            yield names[start : start + _IDS_PER_REQUEST]

    def _as(self, owner: str) -> Server:
        if owner not in self._owners:
            self._owners[owner] = self._server
            if os.geteuid() == 0 and owner != "root" and len(self._owners) <= _MOST_OWNERS:
                try:
                    connection = Server(self._context, self._server_problem, pwd.getpwnam(owner))
                    connection.attributes("server_state")
                    self._owners[owner] = connection
                except KeyError:
                    pass
                except SchedulerError:
                    connection.close()
        return self._owners[owner]


class PbsCanary(CanaryJob):
    def __init__(self, cluster: PbsCluster) -> None:
        super().__init__(cluster.context)
        self._server = cluster.server

    def obstacle(self) -> str | None:
        return self._server.why_no_job_starts()

    def submit(self) -> None:
        settings = conf.load()
        qsub = [f"{settings.exec_dir}/bin/qsub", "-N", self.name, *_OPTIONS]
        queues = self._server.queue_options()
        self._ended = self.submit_with_any(queues, qsub, settings.client_environment())

    def outcome(self) -> object:
        return PROOF if self._ended.code == PROOF else self._ended.err.strip() or self._ended.code

    def why_waiting(self) -> str:
        return "; ".join(about.get("comment", "no comment") for about in self._listed().values())

    def remove(self, waited: float) -> bool:
        if left := list(self._listed()):
            self._server.delete(left if waited > _FORCE_AFTER_SECONDS else [], FORCE)
            self._server.delete(left, "deletehist")
        return not left

    def _listed(self) -> Objects:
        found = self._server.status("job", "", ["Job_Name", "comment"], self._server.with_history())
        return {job: about for job, about in found.items() if about.get("Job_Name") == self.name}

"""Carries out the plans on a running, empty installation, and waits for their effects."""

from collections.abc import Callable
from contextlib import AbstractContextManager, suppress

from pbsreset.plugin import Configuration, TimedOut
from pbsreset.schedulers.openpbs.cluster import PbsCluster
from pbsreset.schedulers.openpbs.configuration import orders, planner, reading, reloading, sections
from pbsreset.schedulers.openpbs.configuration.moms import Moms
from pbsreset.schedulers.openpbs.configuration.planner import Operation
from pbsreset.schedulers.openpbs.configuration.reloading import MOM, Reload
from pbsreset.schedulers.openpbs.onhost import config_files
from pbsreset.toolkit.configuration import hosts_of, kind_of, name_of, of_kind
from pbsreset.toolkit.onhost import daemon_control

UNREAD = "daemons that have not read their files"
"""A fact in the journal, since nothing else shows it once the files have been written."""

_CONNECT_SECONDS = 15.0


class Convergence:
    def __init__(self, cluster: PbsCluster, wanted: Configuration, present: Configuration) -> None:
        self._cluster, self._context, self._server = cluster, cluster.context, cluster.server
        self._wanted, self._seen = wanted, present
        self._outdated: set[str] = set()
        self._moms = Moms(cluster, wanted)

    def run(self, trying_files: AbstractContextManager[None]) -> None:
        found = self._present
        self._do(planner.clearing)
        # Clear again: unsetting may have given a vnode a value that it loses only if made anew.
        self._do(planner.clearing)
        reloads = self._plan_reloads(found)
        released = {pair for reload in reloads.values() for pair in reload.released}
        self._do(planner.clearing, released)
        self._build_resources_and_hooks()
        self._do(planner.creating, "node")
        with trying_files:
            self._reload(reloads)
            # Wait within the block, since a MoM may end on a file that it reads at SIGHUP.
            has_waited = self._moms.await_reports(released)
        if self._context.fact(UNREAD):
            self._context.keep_fact(UNREAD, None)
        if has_waited or any(one.stop for one in reloads.values()):
            self._outdated.update(sections.OBJECTS)
        elif released:
            self._outdated.add("node")
        # Clear once more, since a MoM's report that was under way may have brought values back.
        self._do(planner.clearing)
        self._do(planner.creating, "resource", "queue", "sched")
        self._do(planner.setting)
        self._do(planner.matching_defaults)
        self._start_further_schedulers()
        self._do(planner.switching, *sections.HOOKS)
        self._moms.await_hooks()
        self._do(planner.switching, "sched")
        self._do(planner.mirroring)

    def _plan_reloads(self, found: Configuration) -> dict[str, Reload]:
        wanted, folders = self._wanted, reading.scheduler_folders(self._wanted)
        kept = {key: now for key, now in found.items() if kind_of(key) != "node"}
        kept |= {key: self._present[key] for key in of_kind(self._present, "node")}
        reloads = {
            host: reloading.plan(wanted, kept, host, self._moms.vnodes.get(host, []), folders)
            for host in hosts_of(wanted)
        }
        for host, names in (self._context.fact(UNREAD, dict[str, list[str]]) or {}).items():
            reloads.setdefault(host, Reload()).stop.update(names)
        return reloads

    def _build_resources_and_hooks(self) -> None:
        if planner.creating(self._wanted, self._present, "hook"):
            # Wait for the MoMs to drop deleted hooks, whose names stay taken until then.
            self._moms.await_hooks()
        self._do(planner.creating, "resource", "hook")
        self._do(planner.furnishing_hooks)
        self._moms.await_hooks()

    def _reload(self, reloads: dict[str, Reload]) -> None:
        context, hosts, left = self._context, self._context.hosts, self._context.deadline.remaining
        unread = {host: sorted(one.stop | one.signal) for host, one in reloads.items()}
        if any(unread.values()):
            context.keep_fact(UNREAD, unread)
        stops = {host: sorted(one.stop) for host, one in reloads.items() if one.stop}
        if hosts.here in stops and "pbs_server" in reloads[hosts.here].stop:
            self._server.close()
        self._cluster.stop_on(stops)
        writes = {host: (one.files,) for host, one in reloads.items() if one.files}
        self._cluster.each(config_files.write, writes)
        if stops:
            self._cluster.revive()
        signals = {
            host: (sorted(one.signal), one.mom_preamble if MOM in one.signal else "", left())
            for host, one in reloads.items()
            if one.signal
        }
        self._cluster.each(config_files.reload, signals)
        for host, names in stops.items():
            for name in names:
                self._present.get(f"daemons {host}", {}).pop(name, None)

    def _start_further_schedulers(self) -> None:
        context, missing = self._context, {}
        for section in of_kind(self._wanted, "daemons"):
            running = self._present.get(section, {})
            if names := [name for name in self._wanted[section] if name not in running]:
                missing[name_of(section)] = (names, context.deadline.remaining())
        started = self._cluster.each(daemon_control.start, missing)
        names = [name_of(name) for host in started for name in missing[host][0]]
        # Give up quietly on one that the server turns away: it did so when the baseline was saved.
        with suppress(TimedOut), context.deadline.limited(_CONNECT_SECONDS):
            for _ in context.deadline.poll("the schedulers to connect") if names else ():
                found = self._server.status("sched", attributes=["state"])
                if all(found[name].get("state") != "down" for name in names if name in found):
                    return

    def _do(self, stage: Callable[..., list[Operation]], *arguments: object) -> None:
        for operation in stage(self._wanted, self._present, *arguments):
            section, kind = operation.section, kind_of(operation.section)
            if kind in sections.HOOKS:
                was, now = self._wanted.get(section), self._seen.get(section)
                self._moms.watch_hook(name_of(section), was, now)
            self._outdated.add(kind)
            orders.send(self._server, operation)

    @property
    def _present(self) -> Configuration:
        """Read again where it was changed, since the server fills in defaults of its own."""
        if kinds := self._outdated:
            # Read the server and the schedulers together, since they share attributes.
            kinds |= {"server", "sched"} if kinds & {"server", "sched"} else set()
            kept = {key: now for key, now in self._seen.items() if kind_of(key) not in kinds}
            self._seen, self._outdated = kept | reading.objects(self._server, kinds), set()
        return self._seen

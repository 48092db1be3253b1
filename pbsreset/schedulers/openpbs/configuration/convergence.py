"""Carries out the plans on a running, empty installation, and waits for their effects."""

from collections.abc import Callable
from contextlib import suppress

from pbsreset.errors import TimedOut
from pbsreset.plugin import Configuration, Session
from pbsreset.schedulers.openpbs.cluster import Cluster
from pbsreset.schedulers.openpbs.configuration import orders, planner, reading, reloading, sections
from pbsreset.schedulers.openpbs.configuration.moms import Moms
from pbsreset.schedulers.openpbs.configuration.planner import Operation
from pbsreset.schedulers.openpbs.configuration.reloading import MOM, Reload
from pbsreset.schedulers.openpbs.onhost import config_files, daemons
from pbsreset.schedulers.openpbs.server import Server

UNREAD = "daemons that have not read their files"
"""A note in the journal: once the files are written, nothing else shows it."""

_CONNECT_SECONDS = 15.0


class Convergence:
    def __init__(
        self,
        session: Session,
        server: Server,
        cluster: Cluster,
        wanted: Configuration,
        present: Configuration,
    ) -> None:
        self._session = session
        self._server = server
        self._cluster = cluster
        self._wanted = wanted
        self._seen = present
        self._outdated: set[str] = set()
        self._moms = Moms(session, server, cluster, wanted)
        self._hosts = sorted(set(filter(None, map(sections.host_of, wanted))))

    def run(self) -> None:
        found = self._present
        self._do(planner.clearing)
        # That may have given a vnode something that it can only lose by being made again.
        self._do(planner.clearing)
        reloads = self._plan_reloads(found)
        released = {pair for reload in reloads.values() for pair in reload.released}
        self._do(planner.clearing, released)
        self._build_resources_and_hooks()
        self._do(planner.creating, "node")
        self._reload(reloads)
        if self._moms.await_reports(released) or any(one.stop for one in reloads.values()):
            self._outdated.update(sections.OBJECTS)
        elif released:
            self._outdated.add("node")
        # A report that was under way may have brought back what was cleared.
        self._do(planner.clearing)
        self._do(planner.creating, "resource", "queue", "sched")
        self._do(planner.setting)
        self._start_further_schedulers()
        self._do(planner.switching, *sections.HOOKS)
        self._moms.await_hooks()
        self._do(planner.switching, "sched")
        self._do(planner.mirroring)

    def _plan_reloads(self, found: Configuration) -> dict[str, Reload]:
        wanted, folders = self._wanted, reading.scheduler_folders(self._wanted)
        kept = {key: now for key, now in found.items() if sections.kind_of(key) != "node"}
        kept |= {key: self._present[key] for key in sections.of_kind(self._present, "node")}
        reloads = {
            host: reloading.plan(wanted, kept, host, self._moms.vnodes.get(host, []), folders)
            for host in self._hosts
        }
        for host, names in (self._session.noted(UNREAD) or {}).items():
            reloads.setdefault(host, Reload()).stop.update(names)
        return reloads

    def _build_resources_and_hooks(self) -> None:
        if planner.creating(self._wanted, self._present, "hook"):
            # A hook's name stays taken until the MoMs have dropped it.
            self._moms.await_hooks()
        self._do(planner.creating, "resource", "hook")
        self._do(planner.furnishing_hooks)
        self._moms.await_hooks()

    def _reload(self, reloads: dict[str, Reload]) -> None:
        session, hosts, left = self._session, self._session.hosts, self._session.deadline.remaining
        unread = {host: sorted(one.stop | one.signal) for host, one in reloads.items()}
        if any(unread.values()):
            session.note(UNREAD, unread)
        stops = {host: (sorted(one.stop), left()) for host, one in reloads.items() if one.stop}
        if hosts.here in stops and "pbs_server" in reloads[hosts.here].stop:
            self._server.close()
        hosts.each(daemons.stop, stops)
        writes = {host: (one.files,) for host, one in reloads.items() if one.files}
        hosts.each(config_files.write, writes)
        if stops:
            self._cluster.revive()
        signals = {
            host: (sorted(one.signal), one.mom_preamble if MOM in one.signal else "", left())
            for host, one in reloads.items()
            if one.signal
        }
        hosts.each(config_files.reload, signals)
        if any(unread.values()):
            session.note(UNREAD, None)
        for host, (names, _) in stops.items():
            for name in names:
                self._present.get(f"daemons {host}", {}).pop(name, None)

    def _start_further_schedulers(self) -> None:
        session, missing = self._session, {}
        for section in sections.of_kind(self._wanted, "daemons"):
            running = self._present.get(section, {})
            if names := [name for name in self._wanted[section] if name not in running]:
                missing[sections.name_of(section)] = (names, session.deadline.remaining())
        started = session.hosts.each(daemons.start, missing)
        names = [sections.name_of(name) for host in started for name in missing[host][0]]
        # One that the server turns away was no better when the baseline was saved.
        with suppress(TimedOut), session.deadline.limited(_CONNECT_SECONDS):
            for _ in session.deadline.poll("the schedulers to connect") if names else ():
                found = self._server.status("sched", attributes=["state"])
                if all(found[name].get("state") != "down" for name in names if name in found):
                    return

    def _do(self, stage: Callable[..., list[Operation]], *arguments: object) -> None:
        for operation in stage(self._wanted, self._present, *arguments):
            section, kind = operation.section, sections.kind_of(operation.section)
            if kind in sections.HOOKS:
                was, now = self._wanted.get(section), self._seen.get(section)
                self._moms.note_hook(sections.name_of(section), was, now)
            self._outdated.add(kind)
            orders.send(self._server, operation)

    @property
    def _present(self) -> Configuration:
        """Read again where it was changed, since the server fills in defaults of its own."""
        if kinds := self._outdated:
            # The server and the default scheduler share attributes.
            kinds |= {"server", "sched"} if kinds & {"server", "sched"} else set()
            kept = {
                key: now for key, now in self._seen.items() if sections.kind_of(key) not in kinds
            }
            self._seen, self._outdated = kept | reading.objects(self._server, kinds), set()
        return self._seen

"""Returns a running OpenPBS to a baseline, by carrying out the plans for server and daemons."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path

from pbsreset.plugin import Configuration, Portability, Refused, TimedOut
from pbsreset.schedulers.openpbs import nodes, privacy, private_nodes
from pbsreset.schedulers.openpbs.cluster import PbsCluster
from pbsreset.schedulers.openpbs.configuration import attributes, daemons, planner, reading
from pbsreset.schedulers.openpbs.configuration.daemons import MOM, Moms, Reload
from pbsreset.schedulers.openpbs.configuration.planner import Operation
from pbsreset.schedulers.openpbs.onhost import conf, config_files
from pbsreset.schedulers.pbs_family.server import Server
from pbsreset.toolkit.configuration import (
    file_sections,
    files_of,
    hosts_of,
    kind_of,
    name_of,
    of_kind,
    stale_files,
)
from pbsreset.toolkit.configurator import Configurator
from pbsreset.toolkit.machine import is_this_host
from pbsreset.toolkit.onhost import daemon_control, files
from pbsreset.toolkit.worker import Rejected

_UNREAD = "daemons that have not read their files"
"""Journaled, since once the files are written nothing else shows that a daemon is outdated."""

_CONNECT_SECONDS = 15.0
_CONTENT_TYPES = {"script": "application/x-python", "configuration": "application/x-config"}
# The server checks a hook's configuration file by its suffix, so this name has none.
_IMPORTED = "pbsreset_import"
_SET_BUT_OF_NO_USE_TO_THIS_TYPE = 15026


class PbsConfigurator(Configurator[PbsCluster]):
    differing = staticmethod(attributes.differing)

    def __init__(self, cluster: PbsCluster) -> None:
        super().__init__(cluster)
        self._nodes_that_were_up: list[str] = []

    def objects(self) -> Configuration:
        return reading.objects(self.cluster.server)

    def ordered_kinds(self, wanted: Configuration) -> Collection[str]:
        """Among equals, the scheduler takes the first queue's jobs and fills the first vnode.

        A vnode that is created again is usable only once its MoM has restarted. So the vnodes are
        put in order only if every host can be reached.
        """
        # The server does not delete a queue or vnode that has a job, so wait until none is kept.
        if self.context.request.spares_jobs:
            return ()
        hosts = self.context.hosts
        others = {*hosts.reachable()} & {*hosts_of(wanted)}
        moms = attributes.vnodes_by_mom(wanted)
        can_restart = all(mom in others or is_this_host(mom) for mom in moms)
        return ("queue", "node") if can_restart else ("queue",)

    def converge(self, wanted: Configuration, present: Configuration) -> None:
        if any(stale_files(wanted, present, host) for host in hosts_of(wanted)):
            self._nodes_that_were_up = nodes.those_up(self.cluster)
        convergence = _Convergence(self.cluster, wanted, present)
        convergence.run(self.ordered_kinds(wanted), self.trying_files(wanted, present))

    def go_back(self, wanted: Configuration, earlier: Configuration) -> None:
        """Restart only the daemons that were given new files."""
        unread = self.context.fact(_UNREAD, dict[str, list[str]]) or {}
        self.cluster.disconnect()
        self.cluster.stop_on({host: names for host, names in unread.items() if names})
        self.write_files(earlier)
        self.cluster.start_stopped()
        comments = {
            name_of(section): earlier[section]["comment"]
            for section in of_kind(earlier, "node")
            if "comment" in earlier[section]
        }
        nodes.put_back_comments(self.cluster, comments, self._nodes_that_were_up)

    def files(self, hosts: Iterable[str], known: Configuration) -> Configuration:
        """Includes the files in the sched_priv folder of each scheduler in `known`."""
        folders = list(reading.scheduler_folders(known).values())
        return file_sections(self.cluster.each(config_files.read, dict.fromkeys(hosts, (folders,))))

    def unread_files(
        self, names: Mapping[str, list[str]], moment: float
    ) -> Mapping[str, list[str]]:
        asked = {host: (names[host], moment) for host in names}
        return self.cluster.each(config_files.unread_since, asked)

    def read(self, wanted: Configuration | None = None) -> Configuration:
        if not is_this_host(conf.load().server_host):
            raise Refused(f"baselines need the server's files; run this on {conf.load().server}")
        found = super().read(wanted)
        # Scan for further schedulers, which is slow, only if a section names one.
        known = (wanted or {}) | found
        if len(of_kind(known, "sched")) > 1 or any(" sched_priv_" in name for name in known):
            found |= reading.further_schedulers(self.cluster, hosts_of(found))
        return found

    def write_files(
        self, wanted: Configuration, present: Configuration | None = None
    ) -> dict[str, list[str]]:
        present = self.files(hosts_of(wanted), wanted)
        stale = {host: stale_files(wanted, present, host) for host in hosts_of(wanted)}
        # Always rewrite the fairshare usage. The file in a cold copy has an old time of decay,
        # so the scheduler would decay the usage as soon as it starts.
        for host, records in stale.items():
            was = files_of(wanted, host)
            records |= {name: was[name] for name in filter(config_files.is_usage, was)}
        self.cluster.each(config_files.write, {host: (stale[host],) for host in stale})
        self.context.keep_fact(_UNREAD, None)
        return {host: sorted(records) for host, records in stale.items()}

    def portability(self, present: Configuration) -> Portability:
        # Imported late, since only export and import need it.
        from pbsreset.schedulers.openpbs.configuration import new_installation

        usual = new_installation.portability(self.cluster, present)
        return privacy.portability(usual, self.cluster)

    def objects_on_disk(self) -> Configuration:
        folder, found = reading.hooks_folder(), {}
        with suppress(OSError):
            found["custom resources"] = {"content": files.text(f"{folder.parent}/resourcedef")}
            for name in sorted({file.stem for file in folder.glob("*.[HP][KY]")}):
                attributes = {"content": files.text(f"{folder}/{name}.HK")}
                found[f"hook {name}"] = reading.hook_texts(folder, name) | attributes
        return found


class _Convergence:
    """One return to a baseline. `run` is the order in which PBS accepts the changes."""

    def __init__(self, cluster: PbsCluster, wanted: Configuration, present: Configuration) -> None:
        self._cluster, self._context, self._server = cluster, cluster.context, cluster.server
        self._wanted, self._seen = wanted, present
        self._outdated: set[str] = set()
        self._moms = Moms(cluster, wanted)

    def run(self, ordered: Collection[str], trying_files: AbstractContextManager[None]) -> None:
        found = self._present
        self._do(planner.clearing, ordered)
        # Clear again: an unset gives CPUs to a vnode that had none, which then has to be deleted.
        self._do(planner.clearing, ordered)
        reloads = self._plan_reloads(found)
        released = {pair for reload in reloads.values() for pair in reload.released}
        self._do(planner.clearing, ordered, released)
        self._build_resources_and_hooks()
        self._do(planner.creating, "node")
        with trying_files:
            self._reload(reloads)
            # Wait inside `trying_files`, since a MoM exits if it reads a bad file at SIGHUP.
            has_waited = self._moms.await_reports(released)
        if self._context.fact(_UNREAD):
            self._context.keep_fact(_UNREAD, None)
        if has_waited or any(one.stop for one in reloads.values()):
            self._outdated.update(attributes.OBJECTS)
        elif released:
            self._outdated.add("node")
        # Clear once more, since a MoM's report that was under way may have brought values back.
        self._do(planner.clearing)
        self._do(planner.creating, "resource", "queue", "sched")
        self._do(planner.setting)
        self._do(planner.matching_defaults)
        self._start_further_schedulers()
        self._do(planner.switching, *attributes.HOOKS)
        self._moms.await_hooks()
        self._do(planner.switching, "sched")
        self._do(planner.mirroring)

    def _plan_reloads(self, found: Configuration) -> dict[str, Reload]:
        wanted, folders = self._wanted, reading.scheduler_folders(self._wanted)
        kept = {key: now for key, now in found.items() if kind_of(key) != "node"}
        kept |= {key: self._present[key] for key in of_kind(self._present, "node")}
        reloads = {
            host: daemons.plan(wanted, kept, host, self._moms.vnodes.get(host, []), folders)
            for host in hosts_of(wanted)
        }
        for host, names in (self._context.fact(_UNREAD, dict[str, list[str]]) or {}).items():
            reloads.setdefault(host, Reload()).stop.update(names)
        here = reloads.get(self._context.hosts.here, Reload())
        for told in (one for one in (here.stop, here.signal) if MOM in one):
            told |= private_nodes.further_daemons()
        return reloads

    def _build_resources_and_hooks(self) -> None:
        if planner.creating(self._wanted, self._present, "hook"):
            # Wait for the MoMs to drop deleted hooks, whose names stay taken until then.
            self._moms.await_hooks()
        self._do(planner.creating, "resource", "hook")
        self._do(planner.setting_hooks)
        self._moms.await_hooks()

    def _reload(self, reloads: dict[str, Reload]) -> None:
        context, hosts, left = self._context, self._context.hosts, self._context.deadline.remaining
        unread = {host: sorted(one.stop | one.signal) for host, one in reloads.items()}
        if any(unread.values()):
            context.keep_fact(_UNREAD, unread)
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
        # A scheduler that never connects is no error: the baseline only says that it runs.
        with suppress(TimedOut), context.deadline.limited(_CONNECT_SECONDS):
            for _ in context.deadline.poll("the schedulers to connect") if names else ():
                found = self._server.status("sched", attributes=["state"])
                if all(found[name].get("state") != "down" for name in names if name in found):
                    return

    def _do(self, stage: Callable[..., list[Operation]], *arguments: object) -> None:
        for operation in stage(self._wanted, self._present, *arguments):
            section, kind = operation.section, kind_of(operation.section)
            if kind in attributes.HOOKS:
                was, now = self._wanted.get(section), self._seen.get(section)
                self._moms.watch_hook(name_of(section), was, now)
            self._outdated.add(kind)
            _send(self._server, operation)

    @property
    def _present(self) -> Configuration:
        """Reads the changed kinds of object again, since the server fills in its own defaults."""
        if kinds := self._outdated:
            # Read the server and the schedulers together, since they share attributes.
            kinds |= {"server", "sched"} if kinds & {"server", "sched"} else set()
            kept = {key: now for key, now in self._seen.items() if kind_of(key) not in kinds}
            self._seen, self._outdated = kept | reading.objects(self._server, kinds), set()
        return self._seen


def _send(server: Server, operation: Operation) -> None:
    """The server takes a hook's texts and the sort formula only from a file in its home."""
    command, section, changes = operation
    kind, values = kind_of(section), {key: value for key, _, value in changes}
    with ExitStack() as stack:
        if command == "import":
            ((key, text),) = values.items()
            stack.enter_context(_temporary_file(reading.hooks_folder() / "tmp" / _IMPORTED, text))
            changes = (
                ("content-type", "=", _CONTENT_TYPES[key]),
                ("content-encoding", "=", "default"),
                ("input-file", "=", _IMPORTED),
            )
        elif command == "set" and "job_sort_formula" in values:
            file = reading.hooks_folder().with_name("sched_formula")
            stack.enter_context(_temporary_file(file, values["job_sort_formula"] + "\n"))
        try:
            server.manage(command, kind, name_of(section), changes)
        except Rejected as rejection:
            if (kind, rejection.code) != ("queue", _SET_BUT_OF_NO_USE_TO_THIS_TYPE):
                raise


@contextmanager
def _temporary_file(file: Path, text: str) -> Iterator[None]:
    try:
        file.write_bytes(text.encode(errors="surrogateescape"))
        yield
    finally:
        file.unlink(missing_ok=True)

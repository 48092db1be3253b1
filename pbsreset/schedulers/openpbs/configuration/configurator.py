"""Reads an installation's configuration, and brings it back."""

from contextlib import suppress

from pbsreset.errors import ResetFailed
from pbsreset.plugin import Configuration, Refused, Session
from pbsreset.schedulers.openpbs.cluster import Cluster
from pbsreset.schedulers.openpbs.configuration import reading, sections, text
from pbsreset.schedulers.openpbs.configuration.convergence import UNREAD, Convergence
from pbsreset.schedulers.openpbs.onhost import conf, config_files
from pbsreset.schedulers.openpbs.server import Server
from pbsreset.system.machine import is_this_host

_DESCRIBE_SECONDS = 2.0


class Configurator:
    def __init__(self, session: Session, server: Server, cluster: Cluster) -> None:
        self._session = session
        self._server = server
        self._cluster = cluster

    def read(self) -> Configuration:
        return self._read(None)

    def drift(self, wanted: Configuration) -> list[str]:
        present = self._read(wanted)
        return text.differences(self._within_reach(wanted), present)

    def converge(self, wanted: Configuration) -> None:
        present = self._read(wanted)
        wanted = self._within_reach(wanted)
        Convergence(self._session, self._server, self._cluster, wanted, present).run()

    def write_files(self, wanted: Configuration) -> None:
        hosts = _hosts(wanted)
        present, writes = reading.files(self._session, hosts, wanted), {}
        for host in hosts:
            was, now = sections.files_of(wanted, host), sections.files_of(present, host)
            # The copy's usage file dates its last decay so far back that another would follow.
            stale = [
                name
                for name in was | now
                if was.get(name) != now.get(name) or config_files.is_usage(name)
            ]
            writes[host] = ({name: was.get(name) for name in stale},)
        self._session.hosts.each(config_files.write, writes)
        self._session.note(UNREAD, None)

    def describe(self) -> str:
        found: Configuration = {}
        gaps = []
        try:
            with self._session.deadline.limited(_DESCRIBE_SECONDS):
                found = reading.objects(self._server)
        except (ResetFailed, OSError) as error:
            gaps.append(f"# Incomplete: only files could be read ({error}).\n\n")
            with suppress(OSError):
                found = _left_by_the_server()
        try:
            found |= reading.files(self._session, self._session.hosts.reachable(), found)
        except OSError as error:
            gaps.append(f"# Incomplete: the hosts' files could not be read ({error}).\n\n")
        return "".join(gaps) + text.dump(found)

    def _read(self, wanted: Configuration | None) -> Configuration:
        """Hosts and folders that `wanted` does not know are not its business."""
        settings = conf.load()
        if not is_this_host(settings.values.get("PBS_SERVER_HOST_NAME") or settings.server):
            raise Refused(f"baselines need the server's files; run this on {settings.server}")
        found = reading.objects(self._server)
        hosts = self._session.hosts.reachable() if wanted is None else _hosts(wanted)
        found |= reading.files(self._session, hosts, wanted or found)
        # Looking through the processes is dear, and most sites have a single scheduler.
        known = (wanted or {}) | found
        if len(sections.of_kind(known, "sched")) > 1 or any(
            " sched_priv_" in name for name in known
        ):
            found |= reading.further_schedulers(self._session, hosts)
        return found

    def _within_reach(self, wanted: Configuration) -> Configuration:
        reachable = {None, *self._session.hosts.reachable()}
        return {name: was for name, was in wanted.items() if sections.host_of(name) in reachable}


def _hosts(configuration: Configuration) -> list[str]:
    return sorted(set(filter(None, map(sections.host_of, configuration))))


def _left_by_the_server() -> Configuration:
    folder, found = reading.hooks_folder(), {}
    with suppress(FileNotFoundError):
        resources = (folder.parent / "resourcedef").read_text(errors="replace")
        found["custom resources"] = {"content": resources}
    for name in sorted({file.stem for file in folder.glob("*.[HP][KY]")}):
        found[f"hook {name}"] = reading.hook_texts(folder, name)
        with suppress(FileNotFoundError):
            found[f"hook {name}"]["content"] = (folder / f"{name}.HK").read_text(errors="replace")
    return found

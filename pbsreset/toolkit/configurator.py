"""Reads an installation's configuration, compares it with a baseline, and brings it back."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, Generic, TypeVar

from pbsreset.baselines import differences, secrecy
from pbsreset.baselines.differences import REWRITTEN, Difference
from pbsreset.plugin import Configuration, Portability, ResetFailed, TimedOut
from pbsreset.toolkit import configuration
from pbsreset.toolkit.cluster import Cluster
from pbsreset.toolkit.onhost import file_records

__all__ = ["REWRITTEN", "Configurator", "Difference"]

C = TypeVar("C", bound=Cluster[Any])

# How long a wipe waits for a server that may be broken to describe its configuration, and then to
# answer at all. One that does answer is only slow, and gets this share of the time that is left.
_DESCRIBE_SECONDS, _PING_SECONDS, _SLOW_SERVERS_SHARE = 2.0, 5.0, 0.25
# A rollback stops and starts the daemons. It gets this long, even after the deadline.
_GOING_BACK_SECONDS = 60.0


class Configurator(ABC, Generic[C]):
    """A plugin fills in the first part. Its `Layout` names the configuration files."""

    def __init__(self, cluster: C) -> None:
        self.cluster, self.context = cluster, cluster.context

    @abstractmethod
    def objects(self) -> Configuration:
        """What the running daemons hold, without what changes by itself."""

    @abstractmethod
    def converge(self, wanted: Configuration, present: Configuration) -> None:
        """Undo the differences, and return once the daemons act on the result."""

    def differing(
        self, section: str, wanted: Mapping[str, str], present: Mapping[str, str]
    ) -> list[str]:
        """The keys whose values differ."""
        return differences.differing_keys(section, wanted, present)

    def ordered_kinds(self, wanted: Configuration) -> Collection[str]:
        """The kinds of section whose order the scheduler acts on, and `converge` puts back."""
        return ()

    def expected(self, wanted: Configuration, present: Configuration) -> Configuration:
        """The baseline as it applies now, with what may come and go by itself as it is present."""
        return wanted

    def unread_files(
        self, names: Mapping[str, list[str]], moment: float
    ) -> Mapping[str, list[str]]:
        """By host, those of these files that changed after `moment`, and after a daemon read them.

        A test that edits a file, signals the daemon and puts the file back leaves no other trace.
        `converge` gets each with the key REWRITTEN, which makes it differ from the baseline's.
        """
        return {}

    def portability(self, present: Configuration) -> Portability:
        """What makes exported baselines short, portable and checked."""
        return Portability()

    def files(self, hosts: Iterable[str], known: Configuration) -> Configuration:
        """These hosts' files. Those named in `known` are read even if nothing refers to them."""
        names = {host: (list(configuration.files_of(known, host)),) for host in hosts}
        return configuration.file_sections(self.cluster.each(file_records.read_all, names))

    def read(self, wanted: Configuration | None = None) -> Configuration:
        """Given `wanted`, only the hosts that it names are read."""
        found = self.objects()
        hosts = self.context.hosts.reachable() if wanted is None else configuration.hosts_of(wanted)
        return found | self.files(hosts, wanted or found)

    def drift(self, wanted: Configuration) -> list[Difference]:
        present = self._with_rewritten_marked(wanted, self.read(wanted))
        wanted = self._applicable(wanted, present)
        found = differences.between(wanted, present, self.differing)
        for kind in self.ordered_kinds(wanted):
            found += differences.in_order(wanted, present, kind)
        edited = {one.section for one in found if one.kind == "file" and one.key == "content"}
        closed = self.in_closed_folders(edited)
        closed |= secrecy.closed_files(wanted) | secrecy.closed_files(present)
        # Do not read a link's former target, which may be unreadable.
        closed |= {one.section for one in found if one.key == "link"}
        return [
            replace(one, secret=secrecy.is_secret(one.section, one.key, closed)) for one in found
        ]

    def in_closed_folders(self, sections: Collection[str]) -> set[str]:
        """Those of these files' sections that lie where other users cannot get, or may do so."""
        files = {section: dict[str, str]() for section in sections}
        names = {
            host: list(configuration.files_of(files, host))
            for host in configuration.hosts_of(files)
        }
        closed = self.cluster.each(file_records.in_closed_folders, {h: (names[h],) for h in names})
        return {f"file {host} {name}" for host in names for name in closed.get(host, names[host])}

    def configure(self, wanted: Configuration) -> None:
        present = self._with_rewritten_marked(wanted, self.read(wanted))
        self.converge(self._applicable(wanted, present), present)
        # The daemons have the baseline's files now, so the verification need not look again.
        self.context.baseline_saved_at = math.inf

    def _with_rewritten_marked(
        self, wanted: Configuration, present: Configuration
    ) -> Configuration:
        if self.context.baseline_saved_at == math.inf:
            return present
        equal = {name: one for name, one in present.items() if wanted.get(name) == one}
        names = {h: list(configuration.files_of(equal, h)) for h in configuration.hosts_of(equal)}
        unread = self.unread_files(names, self.context.baseline_saved_at)
        sections = [f"file {host} {name}" for host in unread for name in unread[host]]
        return present | {section: present[section] | {REWRITTEN: "yes"} for section in sections}

    def _applicable(self, wanted: Configuration, present: Configuration) -> Configuration:
        reached = configuration.on_hosts(wanted, self.context.hosts.reachable())
        return self.expected(reached, present)

    def write_files(
        self, wanted: Configuration, present: Configuration | None = None
    ) -> dict[str, list[str]]:
        """Write or remove the files that differ. Returns their names, for each host with any."""
        hosts = configuration.hosts_of(wanted)
        present = self.files(hosts, wanted) if present is None else present
        stale = {host: configuration.stale_files(wanted, present, host) for host in hosts}
        self.cluster.each(file_records.write_all, {h: (stale[h],) for h in hosts if stale[h]})
        return {host: sorted(names) for host, names in stale.items() if names}

    @contextmanager
    def trying_files(self, wanted: Configuration, present: Configuration) -> Iterator[None]:
        """Within the block the daemons take the wanted files. If it fails, they get theirs back."""
        try:
            yield
        except (OSError, ResetFailed) as error:
            hosts = configuration.hosts_of(wanted)
            if not any(configuration.stale_files(wanted, present, host) for host in hosts):
                raise
            try:
                with self.context.deadline.replaced(_GOING_BACK_SECONDS):
                    self.go_back(wanted, present)
                outcome = "the daemons run with their earlier files again"
            except (OSError, ResetFailed) as second:
                outcome = f"going back to the earlier files failed too: {second}"
            raise ResetFailed(f"{error}\n  {outcome}") from None

    def go_back(self, wanted: Configuration, earlier: Configuration) -> None:
        """Start the daemons with the earlier files, since they would not run with the wanted."""
        self.cluster.stop()
        self.write_files(earlier)
        self.cluster.start_stopped()

    def objects_on_disk(self) -> Configuration:
        """For `describe`, when the daemons do not answer."""
        return {}

    def describe(self) -> str:
        """As text for people: as much as can still be read."""
        gaps = []
        try:
            found = self._objects_unless_hung()
        except (ResetFailed, OSError) as error:
            gaps.append(f"# Incomplete: only files could be read ({error}).\n\n")
            found = self.objects_on_disk()
        try:
            found |= self.files(self.context.hosts.reachable(), found)
        except OSError as error:
            gaps.append(f"# Incomplete: the hosts' files could not be read ({error}).\n\n")
        return "".join(gaps) + configuration.dump(found)

    def _objects_unless_hung(self) -> Configuration:
        deadline = self.context.deadline
        with suppress(TimedOut), deadline.limited(_DESCRIBE_SECONDS):
            return self.objects()
        try:
            with deadline.limited(deadline.remaining() * _SLOW_SERVERS_SHARE):
                with deadline.limited(_PING_SECONDS):
                    self.cluster.ping()
                return self.objects()
        except ResetFailed as error:
            self.context.warn(f"the archive lacks the server's settings: {error}")
            raise

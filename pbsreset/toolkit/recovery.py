"""The capabilities KeepOldHome, KeepSiteFiles and CutOutput, for a scheduler with a Layout."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from typing import Any

from pbsreset.plugin import Refused, ResetFailed, SchedulerContext
from pbsreset.toolkit.cluster import Cluster
from pbsreset.toolkit.onhost import home, old_home, room
from pbsreset.transport import commands


class Recovery:
    context: SchedulerContext
    cluster: Cluster[Any]

    def cold_programs(self) -> Sequence[str]:
        """The programs that a cold route looks for in this host's PATH."""
        return ()

    def check_means(self) -> None:
        for program in self.cold_programs():
            if not commands.find(program):
                raise Refused(f"replacing the home needs {program}, which is not installed")
        for host, shortage in self.cluster.everywhere(room.shortage).items():
            if shortage:
                raise Refused(f"on {host}, {shortage}")

    def keep_old_home(self, token: str) -> bool:
        kept = self.cluster.everywhere(old_home.keep, token)
        for host in (host for host in kept if kept[host] is False):
            self.context.warn(f"{host} has no room for two homes, so the old one was not kept")
        return bool(kept[self.context.hosts.here]) and False not in kept.values()

    def site_files(self) -> dict[str, dict[str, str]]:
        return self.cluster.everywhere(home.site_files)

    def settings_files(self) -> dict[str, dict[str, str]]:
        return self.cluster.everywhere(home.settings_files)

    def bring_back_old_home(self, token: str) -> None:
        if not self.cluster.everywhere(old_home.bring_back, token)[self.context.hosts.here]:
            raise ResetFailed("the old home is not there any more; make one with --strategy wipe")

    def stop_hosts(self, hosts: Sequence[str]) -> None:
        self.cluster.stop_on(dict.fromkeys(hosts))

    def bring_back_hosts(self, tokens: Mapping[str, str]) -> None:
        self.cluster.each(old_home.bring_back, {host: [tokens[host]] for host in tokens})

    def drop_old_home(self) -> None:
        self.cluster.everywhere(old_home.drop)

    def cut_output(self, jobs: Sequence[str] | None) -> Sequence[str]:
        user, seconds = self.context.request.user, time.monotonic() - self.context.began
        cut = self.cluster.everywhere(room.cut_output, user, jobs, seconds)
        return [f"{path} on {host}" for host in cut for path in cut[host]]

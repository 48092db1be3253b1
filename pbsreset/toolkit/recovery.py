"""The capabilities KeepOldHome and CutOutput, for any scheduler that has a Layout."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from pbsreset.plugin import Refused, ResetFailed, SchedulerContext
from pbsreset.toolkit.cluster import Cluster
from pbsreset.toolkit.onhost import old_home, room
from pbsreset.transport import commands


class Recovery:
    context: SchedulerContext
    cluster: Cluster[Any]
    copy_holds_the_home = False
    """Whether the cold copy has every file of this host's first home, the site's own too."""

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

    def carry_over_own_files(self, token: str) -> None:
        # Leave the copied home as the copy has it if this run was asked for restore. That is the
        # one way to undo changes to files that a baseline does not record.
        hosts = self.context.hosts
        is_exact = self.copy_holds_the_home and self.context.request.strategy == "restore"
        calls = {host: [token, is_exact and host == hosts.here] for host in hosts.reachable()}
        self.cluster.each(old_home.carry_over, calls)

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
        cut = self.cluster.everywhere(room.cut_output, self.context.request.user, jobs)
        return [f"{path} on {host}" for host in cut for path in cut[host]]

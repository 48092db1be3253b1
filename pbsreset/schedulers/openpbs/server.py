"""One connection to OpenPBS's server."""

from __future__ import annotations

import pwd
from collections.abc import Callable, Iterable

from pbsreset.plugin import SchedulerContext
from pbsreset.schedulers.openpbs.onhost import conf
from pbsreset.schedulers.pbs_family import server

# An exiting job accepts this option only alone, so its history is deleted by a second request.
FORCE = "force"
_NO_NODES = 15064


class Server(server.Server):
    none_found = (_NO_NODES,)

    def __init__(
        self,
        context: SchedulerContext,
        trouble: Callable[[], str | None],
        user: pwd.struct_passwd | None = None,
    ) -> None:
        client, library = f"{__package__}.libpbs:Library", f"{conf.load().library_dir}/libpbs.so.0"
        super().__init__(
            context, client, [library], lambda: conf.load().client_environment(), trouble, user
        )

    def manage(
        self, command: str, kind: str, name: str, changes: Iterable[server.Change] = ()
    ) -> None:
        """Switches the default scheduler through the server, whose `scheduling` mirrors its own.

        Setting either sets both. But up to 20.0.1 only this way also saves both, and the server's
        would be stale after a crash.
        """
        changes = list(changes)
        keys = [key for key, _, _ in changes]
        if (command, kind, name, keys) == ("set", "sched", "default", ["scheduling"]):
            kind, name = "server", ""
        super().manage(command, kind, name, changes)

    def is_scheduling(self) -> bool:
        """Asks the scheduler, since the server's mirror may be stale."""
        found = self.status("sched", attributes=["scheduling"])
        return found.get("default", {}).get("scheduling") == "True"

    def with_history(self) -> str:
        """The option that makes a listing include finished jobs, which is an error without any."""
        return "x" if self.attribute("job_history_enable") == "True" else ""

    def blocking_jobs(self) -> server.Objects:
        """Those submitted with `-W block=true`."""
        return dict(self.request("list blocking jobs", "blocking"))

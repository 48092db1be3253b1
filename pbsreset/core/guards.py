"""The reasons to refuse a reset. All are checked before anything changes."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence

from pbsreset.errors import Message, Option, Refused
from pbsreset.plugin.context import SchedulerContext
from pbsreset.plugin.model import Request, SiteFacts
from pbsreset.plugin.scheduler import DormantHosts, Scheduler, TellAge
from pbsreset.results import Workload
from pbsreset.toolkit.machine import own_name

_OLD_SECONDS = 3600


def check_privilege(site: SiteFacts, request: Request) -> None:
    if site.privileged:
        return
    me = own_name()
    if request.user != me:
        raise Refused(
            f"this needs root, or --sudo; to remove only your own jobs, run: pbsreset --user {me}"
        )


def check_named_server(site: SiteFacts, request: Request) -> None:
    if request.server is not None and not _same_host(request.server, site.server):
        raise Refused(
            Message(
                Option("server"), f" names {request.server}, but the server here is {site.server}"
            )
        )


class ProductionGuard:
    """Refuses an installation that shows a sign of production, unless its server was named."""

    def __init__(self, context: SchedulerContext, scheduler: Scheduler) -> None:
        self._scheduler, self._site, self._request = scheduler, scheduler.site, context.request
        self.will_ask = False
        """Whether a person is about to be asked, whose yes accepts old jobs."""
        self.to_confirm: str | None = None
        """The sign that this person has to be shown."""

    @property
    def _applies(self) -> bool:
        if self._request.own_scope and not self._site.privileged:
            # The scope `own` removes only the caller's new jobs, and changes no setting.
            return False
        return self._request.server is None and not self._site.is_private

    def check_server(self) -> None:
        """Refuse a remote server or a failover pair, by the files alone, before any remote call."""
        self._refuse(
            {
                "its server runs on another host": not self._site.server_is_here,
                "it is a failover pair": self._site.failover,
            }
        )

    def check_hosts(self, other_hosts: Sequence[str]) -> None:
        if self._applies and isinstance(self._scheduler, DormantHosts):
            other_hosts = sorted({*other_hosts, *self._scheduler.dormant_hosts()})
        self._refuse({f"it has other execution hosts ({_some(other_hosts)})": bool(other_hosts)})

    def check_age(self, workload: Workload | None) -> None:
        """Refuse if a job is old.

        If the server does not answer, `workload` is None, and the ages come from its files.
        """
        scheduler, request = self._scheduler, self._request
        if workload and not (workload.jobs or workload.history or workload.reservations):
            return
        if request.in_test_run or self.to_confirm or not self._applies:
            return
        if not isinstance(scheduler, TellAge):
            return
        find = scheduler.older_than if workload else scheduler.stored_before
        if old := find(time.time() - _OLD_SECONDS):
            sign = f"{_some(old)} {'are' if old[1:] else 'is'} over an hour old"
            self._refuse({sign: not self.will_ask})
            self.to_confirm = f"this may be a production system: {sign}"

    def _refuse(self, signs: Mapping[str, bool]) -> None:
        found = [sign for sign, is_present in signs.items() if is_present]
        if found and self._applies:
            doubt = f"this may be a production system: {' and '.join(found)}; if you mean it, "
            raise Refused(Message(doubt, Option("server", self._site.server)))


def check_home_may_be_replaced(site: SiteFacts) -> None:
    if site.failover:
        raise Refused("the home of a failover pair is never replaced; use qdel or fast-kill")
    if not site.server_is_here:
        raise Refused(f"the home can only be replaced from the server's host, {site.server}")


def _same_host(one: str, other: str) -> bool:
    """A short name stands for its long form, but two different long names never match."""
    shorter, longer = sorted((one.lower(), other.lower()), key=len)
    return shorter == longer or (shorter == longer.partition(".")[0] and not shorter.isdigit())


def _some(names: Sequence[str], most: int = 5) -> str:
    return ", ".join([*names[:most], "..."] if len(names) > most else names)

"""Stands in for PTL's clean-ups and reverts. Whatever pbsreset cannot do, PTL still does itself."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from typing import Any, Literal

from ptl.lib.pbs_testlib import Server
from ptl.utils.pbs_testsuite import PBSTestSuite

from pbsreset.testing import ptl_resets
from pbsreset.testing.ptl_caches import Caches

_SWITCHES = (
    *("revert_to_defaults", "server_revert_to_defaults", "sched_revert_to_defaults"),
    *("mom_revert_to_defaults", "comm_revert_to_defaults", "revert_hooks", "revert_queues"),
    *("revert_resources", "del_hooks", "del_queues", "del_scheds", "del_vnodes"),
)
_REVERTS = ("revert_servers", "revert_pbsconf", "revert_schedulers", "revert_moms", "revert_comms")
_REVERT_PARTS = ("revert_server", "revert_scheduler", "revert_mom", "revert_comm", "add_mgrs_opers")
_ABSENT = object()


@contextmanager
def installed() -> Iterator[None]:
    shortcuts = _Shortcuts()
    with ExitStack() as exits:
        exits.callback(shortcuts.forget)
        for owner, name, method in (
            (Server, "cleanup_jobs", partial(shortcuts.clean_up, "jobs")),
            (Server, "cleanup_reservations", partial(shortcuts.clean_up, "reservations")),
            (PBSTestSuite, "setUp", shortcuts.set_up),
            (PBSTestSuite, "tearDown", shortcuts.tear_down),
        ):
            exits.enter_context(_replaced(owner, name, _around(getattr(owner, name), method)))
        yield


class _Shortcuts:
    def __init__(self) -> None:
        self._saved_on: Any = None
        self._reverted: tuple[object, Caches] | None = None
        """What PTL's last own revert depended on, and what its objects held after it."""

    def clean_up(
        self, only: Literal["jobs", "reservations"], own: Callable[..., Any], server: Any
    ) -> Any:
        if ptl_resets.removed(only, server):
            return True if only == "jobs" else None
        return own(server)

    def set_up(self, own: Callable[[Any], None], suite: Any) -> None:
        if not _reverts_everything(suite):
            own(suite)
            return
        if self._reverted and self._reverted[0] != _inputs(suite):
            self._reverted = None
        with ExitStack() as exits:

            def revert_servers() -> None:
                if self._reverted and ptl_resets.returned_to_baseline(suite.server):
                    self._reverted[1].put_back()
                else:
                    self._reverted = None
                    exits.close()
                    suite.revert_servers()

            for name in _REVERTS:
                method = revert_servers if name == "revert_servers" else _nothing
                exits.enter_context(_replaced(suite, name, method))
            own(suite)
        if not self._reverted and ptl_resets.saved_baseline(suite.server):
            self._saved_on, self._reverted = suite.server, (_inputs(suite), Caches(suite))

    def tear_down(self, own: Callable[[Any], None], suite: Any) -> None:
        server = suite.server
        if not _reverts_everything(suite) or len(server.schedulers) > 1:
            return own(suite)
        with ExitStack() as exits:

            def cleanup_jobs() -> None:
                exits.close()
                if not ptl_resets.removed("jobs", server):
                    Server.cleanup_jobs.__wrapped__(server)
                    return
                # pbsreset has just seen these healthy, and asking PTL takes a dozen commands.
                for daemon in (*suite.comms.values(), *suite.moms.values(), suite.scheduler):
                    if daemon.hostname == server.hostname:
                        exits.enter_context(_replaced(daemon, "isUp", lambda **_: True))
                if self._reverted:
                    exits.enter_context(_replaced(server, "delete_sched_config", _nothing))

            exits.enter_context(_replaced(server, "cleanup_jobs", cleanup_jobs))
            return own(suite)

    def forget(self) -> None:
        if self._saved_on:
            ptl_resets.delete_baseline(self._saved_on)


def _reverts_everything(suite: Any) -> bool:
    """A baseline is all or nothing, so it serves only for PTL's complete, unaltered revert."""
    return (
        not (suite.use_cur_setup or "skip-setup" in suite.conf)
        and all(getattr(suite, switch, True) for switch in _SWITCHES)
        and not any(_overrides(suite, name) for name in (*_REVERTS, *_REVERT_PARTS))
        and all(mom.revert_to_default and not mom.is_cpuset_mom() for mom in suite.moms.values())
        and len(suite.servers) == 1
    )


def _overrides(suite: Any, name: str) -> bool:
    below = type(suite).__mro__[: type(suite).__mro__.index(PBSTestSuite)]
    return any(name in vars(owner) for owner in (suite, *below))


def _inputs(suite: Any) -> object:
    """Each class makes new objects, and its setUpClass may change what PTL never reverts."""
    defaults = [suite.server.dflt_attributes, *(mom.dflt_config for mom in suite.moms.values())]
    return type(suite), suite.server, repr((defaults, suite.conf.get("clienthost")))


def _around(own: Callable[..., Any], ours: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(own)
    def method(self: Any, *arguments: Any, **keywords: Any) -> Any:
        # Older versions of PTL take `extend` and `runas`, which only PTL can honour.
        return own(self, *arguments, **keywords) if arguments or keywords else ours(own, self)

    return method


@contextmanager
def _replaced(owner: Any, name: str, value: object) -> Iterator[None]:
    earlier = vars(owner).get(name, _ABSENT)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if earlier is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, earlier)


def _nothing() -> None:
    pass

"""The drop-in: a nose plugin that patches PTL to clean up and revert through pbsreset.

Whatever pbsreset cannot do is handed over to PTL's own method, which each patch gets as `own`.
"""

from __future__ import annotations

import collections
import collections.abc
import inspect
import logging
import os
import time
import unittest
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial, wraps
from pathlib import Path
from typing import Any, Literal

from nose.plugins.base import Plugin
from ptl.lib.pbs_testlib import PBSService, Server
from ptl.utils.pbs_dshutils import DshUtils, TimeOut
from ptl.utils.pbs_testsuite import PBSTestSuite
from ptl.utils.pbs_testusers import PBS_ALL_USERS
from ptl.utils.plugins import ptl_test_runner

from pbsreset.errors import PbsResetError, Refused
from pbsreset.ptl import account, resets
from pbsreset.ptl.log_window import LogWindow
from pbsreset.ptl.resets import Caches, Reverted

_SWITCHES = (
    *("revert_to_defaults", "server_revert_to_defaults", "sched_revert_to_defaults"),
    *("mom_revert_to_defaults", "comm_revert_to_defaults", "revert_hooks", "revert_queues"),
    *("revert_resources", "del_hooks", "del_queues", "del_scheds", "del_vnodes"),
)
_REVERTS = ("revert_servers", "revert_pbsconf", "revert_schedulers", "revert_moms", "revert_comms")
_REVERT_PARTS = ("revert_server", "revert_scheduler", "revert_mom", "revert_comm", "add_mgrs_opers")
_ABSENT = object()

_log = logging.getLogger("ptl.pbsreset")
_ASSERTIONS = {
    "assertEquals": "assertEqual",
    "assertNotEquals": "assertNotEqual",
    "assertRegexpMatches": "assertRegex",
    "assertRaisesRegexp": "assertRaisesRegex",
}


@contextmanager
def installed(revert_file: Path | None) -> Iterator[None]:
    patches = _Patches(revert_file)
    with ExitStack() as exits:
        exits.callback(patches.forget)
        for owner, name, method in (
            (Server, "cleanup_jobs", partial(patches.clean_up, "jobs")),
            (Server, "cleanup_reservations", partial(patches.clean_up, "reservations")),
            (PBSTestSuite, "setUpClass", patches.set_up_class),
            (PBSTestSuite, "setUp", patches.set_up),
            (PBSTestSuite, "tearDown", patches.tear_down),
            (PBSService, "log_lines", patches.window.log_lines),
            (
                ptl_test_runner.PTLTestRunner,
                "check_hardware_status_and_core_files",
                _look_for_core_files,
            ),
        ):
            exits.enter_context(_replaced(owner, name, _around(owner, name, method)))
        exits.enter_context(_replaced(ptl_test_runner, "DshUtils", _WithoutSudo))
        yield


class _WithoutSudo(DshUtils):  # type: ignore[misc]
    """For PTL's search for core files before each test, which would start sudo for each folder."""

    def listdir(self, hostname: str | None = None, path: str | None = None, **named: Any) -> Any:
        if os.geteuid() == 0 and self.is_localhost(hostname):
            named |= {"sudo": False, "runas": None}
        return super().listdir(hostname, path, **named)


def _look_for_core_files(own: Callable[..., None], runner: Any, test: Any) -> None:
    """Search the users' homes with one command for each host, where PTL takes twenty."""
    with _replaced(ptl_test_runner, "PBS_ALL_USERS", ()):
        own(runner, test)
    homes = sorted({user.home for user in PBS_ALL_USERS if user.home})
    search = ["find", *homes, "-mindepth", "1", "-maxdepth", "1"]
    hosts = {host for role in ("servers", "moms", "comms") for host in runner.param_dict[role]}
    for host in sorted(hosts) if homes else ():
        listing = DshUtils().run_cmd(host, search, sudo=True, logerr=False, level=logging.DEBUG)
        for file in listing["out"]:
            if os.path.basename(file).startswith("core"):
                _log.warning("%s: core file found: %s", host, file)


class _Patches:
    def __init__(self, revert_file: Path | None) -> None:
        self._revert_file = revert_file
        self._server_is_new = revert_file is not None
        """Whether it has only just started, so that a restart would change nothing."""
        self.window = LogWindow()
        self._has_saved = False
        self._reverted: Reverted | None = None
        self._why_no_baseline = "the run's first, which shows what they produce"
        self._test = "setUpClass"
        self._is_handed_over = False

    @contextmanager
    def _handing_over(self, task: str, reason: object) -> Iterator[None]:
        """Record that PTL does this task itself.

        Its reverts call its clean-ups, so a nested block is not counted again.
        """
        if self._is_handed_over:
            yield
            return
        reason, began = str(reason).partition("\n")[0], time.monotonic()
        _log.warning("pbsreset leaves %s to PTL: %s", task, reason)
        self._is_handed_over = True
        try:
            yield
        finally:
            self._is_handed_over = False
            entry = {"test": self._test, "task": task, "reason": reason}
            account.current.hand_overs.append({**entry, "seconds": time.monotonic() - began})

    def clean_up(
        self,
        only: Literal["jobs", "reservations"],
        own: Callable[..., Any],
        server: Any,
        *given: Any,
        **named: Any,
    ) -> Any:
        if given or named:
            # Older versions of PTL take `extend` and `runas`, which only PTL can honour.
            return own(server, *given, **named)
        self._remove(only, own, server)
        return True if only == "jobs" else None

    def _remove(
        self, only: Literal["jobs", "reservations"], own: Callable[[Any], Any], server: Any
    ) -> bool:
        """Whether pbsreset did it, and found all healthy."""
        try:
            return resets.remove(only, server)
        except resets.SchedulerLooped as error:
            # Give the verdict that PTL would, but without its ten minutes of waiting.
            raise TimeOut(f"PTL's clean-up would wait for ever, so pbsreset {error}") from None
        except PbsResetError as error:
            reason = str(error)
        with self._handing_over(f"cleanup_{only}", reason):
            own(server)
        return False

    def set_up_class(self, own: Callable[[Any], None], cls: Any) -> None:
        self._test = f"{cls.__name__}.setUpClass"
        # PTL would go on reverting through the first class's scheduler object, not this one's.
        cls.schedulers.clear()
        with ExitStack() as exits:
            init_servers, init_comms = cls.init_servers, cls.init_comms

            def init_servers_that_are_up() -> None:
                # PTL would ask with a second qstat, which sleeps 200 ms so soon after the first.
                with _replaced(Server, "isUp", lambda *_: True):
                    init_servers()

            def after_the_objects_are_made() -> None:
                init_comms()
                if self._can_spare_restart(cls):
                    exits.enter_context(_replaced(cls.server, "restart", lambda: True))
                # To tell whether this is a Cray, PTL looks at a log once and then sleeps.
                for mom in cls.moms.values():
                    without_sleep = partial(mom.log_match, interval=0)
                    exits.enter_context(_replaced(mom, "log_match", without_sleep))

            if not overrides(cls, "init_comms"):
                exits.enter_context(_replaced(cls, "init_comms", after_the_objects_are_made))
            if self._server_is_new and not overrides(cls, "setUpClass"):
                exits.enter_context(_replaced(cls, "init_servers", init_servers_that_are_up))
            own(cls)
        is_first, self._server_is_new = self._server_is_new, False
        if is_first and self._revert_file and not _reason_to_hand_over(cls):
            self._begin_from_stored_revert(cls, self._revert_file)

    def _begin_from_stored_revert(self, cls: Any, file: Path) -> None:
        """Spare this host PTL's first revert. If no host has stored its result yet, store it."""
        self._reverted = resets.load_revert(file, cls.server)
        if overrides(cls, "setUpClass"):
            return  # It may have changed the host, so that the result would not suit other classes.
        with suppress(PbsResetError):
            self._reverted_for(cls)
            resets.drift(cls.server)
            return
        self._reverted = None
        if not _keeps_roles(cls):
            return  # An imported baseline leaves each host's nodes and daemons as they are.
        self._why_no_baseline = "the first with this installation, whose result is kept"
        # Run only PTL's setUp. The class's own may change the host, and the result must suit all.
        self.set_up(PBSTestSuite.setUp.__wrapped__, object.__new__(cls))
        if self._reverted:
            resets.store_revert(file, cls.server, self._reverted)

    def _can_spare_restart(self, cls: Any) -> bool:
        """A class that sets itself up in its own way may count on the server's restart."""
        if _reason_to_hand_over(cls) or overrides(cls, "setUpClass"):
            return False
        if self._server_is_new:
            return True
        if cls.server.pbs_conf.get("PBS_LOG_HIGHRES_TIMESTAMP") != "1":
            return True  # The first setUp adds this, and restarts every daemon.
        with suppress(PbsResetError):
            self._reverted_for(cls)
            resets.drift(cls.server)
            return True
        return False

    def _reverted_for(self, suite: Any) -> Reverted:
        if not self._reverted:
            raise Refused(self._why_no_baseline)
        if self._reverted.inputs != _inputs(suite):
            raise Refused("this class has other hosts or defaults than the last")
        return self._reverted

    def set_up(self, own: Callable[[Any], None], suite: Any) -> None:
        self._test = f"{type(suite).__name__}.{suite._testMethodName}"
        resets.wait_for_free_ports()
        if reason := _reason_to_hand_over(suite):
            with self._handing_over("the reverts", reason):
                own(suite)
            resets.end_scheduler_loops(suite.server)
        else:
            self._set_up_from_baseline(own, suite)
        account.last_test = self._test

    def _set_up_from_baseline(self, own: Callable[[Any], None], suite: Any) -> None:
        with ExitStack() as hand_over, ExitStack() as patches:

            def revert_servers() -> None:
                try:
                    reverted = self._reverted_for(suite)
                    resets.return_to_baseline(suite, reverted.nodes)
                    self.window.note_revert()
                    reverted.caches.put_back(suite)
                    return
                except PbsResetError as error:
                    hand_over.enter_context(self._handing_over("the reverts", error))
                self._reverted, self._why_no_baseline = None, "PTL's last ones failed"
                patches.close()
                suite.revert_servers()

            for name in _REVERTS:
                method = revert_servers if name == "revert_servers" else _nothing
                patches.enter_context(_replaced(suite, name, method))
            own(suite)
        if not self._reverted:
            resets.end_scheduler_loops(suite.server)
            self._save_baseline(suite)

    def _save_baseline(self, suite: Any) -> None:
        try:
            resets.save_baseline(suite.server)
        except PbsResetError as error:
            self._why_no_baseline = f"their result could not be saved: {error}"
        else:
            nodes = resets.node_order(suite.server)
            self._has_saved, self._reverted = True, Reverted(_inputs(suite), Caches(suite), nodes)

    def tear_down(self, own: Callable[[Any], None], suite: Any) -> None:
        server = suite.server
        if _reason_to_hand_over(suite):
            return own(suite)
        with ExitStack() as exits:

            def cleanup_jobs() -> None:
                exits.close()
                is_healthy = self._remove("jobs", Server.cleanup_jobs.__wrapped__, server)
                # PTL would start each further scheduler that is down, only to kill it next.
                spared = [one for name, one in suite.scheds.items() if name != "default"]
                if is_healthy:
                    # pbsreset has just seen these healthy, and asking PTL takes a dozen commands.
                    daemons = (*suite.comms.values(), *suite.moms.values(), suite.scheduler)
                    spared += [one for one in daemons if one.hostname == server.hostname]
                for daemon in spared:
                    exits.enter_context(_replaced(daemon, "isUp", lambda **_: True))
                if self._reverted and len(server.schedulers) == 1:
                    exits.enter_context(_replaced(server, "delete_sched_config", _nothing))

            exits.enter_context(_replaced(server, "cleanup_jobs", cleanup_jobs))
            return own(suite)

    def forget(self) -> None:
        if self._has_saved:
            resets.delete_baseline()


def _reason_to_hand_over(suite: Any) -> str | None:
    """Why PTL must revert this suite itself: a baseline can only replace its complete revert."""
    moms = suite.moms.values()
    reasons = {
        "--use-current-setup is given": suite.use_cur_setup,
        "skip-setup is given": "skip-setup" in suite.conf,
        **{f"{name} is off": True for name in switched_off(suite)},
        **{f"{name} is overridden": overrides(suite, name) for name in _REVERTS + _REVERT_PARTS},
        "a MoM's revert_to_default is off": not all(mom.revert_to_default for mom in moms),
        "a MoM uses cpusets": any(mom.is_cpuset_mom() for mom in moms),
        "there are several servers": len(suite.servers) > 1,
        "a pbs_comm has a host of its own": _hosts(suite.comms) - _hosts(suite.moms, suite.servers),
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def _hosts(*kinds: Any) -> set[str]:
    return {daemon.shortname for daemons in kinds for daemon in daemons.values()}


def _keeps_roles(suite: Any) -> bool:
    """Whether PTL's revert will leave every MoM and pbs_comm of a new installation where it is."""
    nodes = set(resets.node_order(suite.server))
    return _hosts(suite.moms) == nodes and _hosts(suite.comms) == _hosts(suite.servers)


def switched_off(suite: Any) -> list[str]:
    """The parts of PTL's revert that a test, or a test class, goes without."""
    return [name for name in _SWITCHES if not getattr(suite, name, True)]


def overrides(suite: Any, name: str) -> bool:
    """Whether a test, or a test class, replaces this attribute of PBSTestSuite."""
    classes = (suite if isinstance(suite, type) else type(suite)).__mro__
    return any(name in vars(owner) for owner in (suite, *classes[: classes.index(PBSTestSuite)]))


def _inputs(suite: Any) -> str:
    """What the result of PTL's revert depends on."""
    defaults = [suite.server.dflt_attributes, *(mom.dflt_config for mom in suite.moms.values())]
    hosts = [suite.server.hostname, suite.moms.keys(), suite.comms.keys()]
    return repr((hosts, defaults, suite.conf.get("clienthost")))


def _around(owner: type, name: str, ours: Callable[..., Any]) -> object:
    """A method that calls `ours` with PTL's own function first."""
    found = next(vars(one)[name] for one in owner.__mro__ if name in vars(one))
    own = found.__func__ if isinstance(found, classmethod) else found

    @wraps(own)
    def method(*given: Any, **named: Any) -> Any:
        return ours(own, *given, **named)

    return classmethod(method) if isinstance(found, classmethod) else method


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


def restore_removed_names() -> None:
    """Put back the names that nose and PTL's tests use, and that later Pythons have removed."""
    for owner, name, value in (
        (collections, "Callable", collections.abc.Callable),
        # nose reads only the first field, which is the same in both.
        (inspect, "getargspec", lambda function: inspect.getfullargspec(function)[:4]),
        *((unittest.TestCase, a, getattr(unittest.TestCase, b)) for a, b in _ASSERTIONS.items()),
    ):
        if not hasattr(owner, name):
            setattr(owner, name, value)


# pbs_benchpress imports its plugins just before nose first needs these.
restore_removed_names()


class DropIn(Plugin):  # type: ignore[misc]
    """Makes PTL clean up and revert through pbsreset, for the length of a run."""

    name = "pbsreset"
    enabled = True
    revert_file: Path | None = None
    """On a new host of the runner's: where the result of PTL's first revert is kept."""

    def options(self, parser: Any, env: Any) -> None:
        """Naming the plugin is the switch, so nose's own --with option is left out."""

    def configure(self, options: Any, conf: Any) -> None:
        self._exits = ExitStack()

    def begin(self) -> None:
        self._exits.enter_context(installed(self.revert_file))

    def finalize(self, result: Any) -> None:
        self._exits.close()
        logging.getLogger("ptl.pbsreset").info("pbsreset: %s", "\n".join(account.current.lines()))

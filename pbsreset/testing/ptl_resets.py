"""pbsreset's calls on the server of a PTL suite. A PbsResetError means that PTL must step in."""

from __future__ import annotations

import logging
import os
import re
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal, TypeVar

from pbsreset import api
from pbsreset.errors import PbsResetError, Refused
from pbsreset.results import Status, counted
from pbsreset.schedulers.openpbs.onhost import conf
from pbsreset.testing import ptl_account

_BASELINE = "ptl-drop-in"
# PTL deletes by force too. And a named strategy never gives way to one that would move the logs.
_STRATEGY = "fast-kill"
# PTL's own way must still fit into the time allowed for a test.
_TIMEOUT_SECONDS = 120.0
# With no jobs left, the slowest way back restarts every daemon, which takes about 10 s.
_REVERT_SECONDS = 30.0
# PTL deletes all vnodes with one request, and wins from about this many differences.
_MOST_DIFFERENCES = 1000
_NEW_QUEUE = (
    "delete queue workq",
    "create queue workq queue_type=Execution,enabled=True,started=True",
    "set server default_queue=workq",
)
# Lines of drift about what PTL's reverts leave as it is, so that later tests may count on it.
_KEPT_BY_PTL = re.compile(
    r"\S*pbs_environment on |pbshook |hook pbs_cgroups(?!: enabled is)"
    r"|server: (pbs_license_\w+|power_provisioning|provision_enable) is "
    r"|pbs\.conf on .*PBS_(EXEC|SCP)="
)

_log = logging.getLogger("ptl.pbsreset")
_Result = TypeVar("_Result")


def remove(only: Literal["jobs", "reservations"], server: Any) -> bool:
    """Returns whether all is healthy. With nothing to remove, it need not be."""
    status = _status(server)
    if not status.workload or status.uninspected_hosts or _has(only, status):
        _require_health(status)
        _reset(server, _TIMEOUT_SECONDS, only=only)
    return status.ok


def _has(only: str, status: Status) -> bool:
    assert status.workload
    if only == "reservations":
        return bool(status.workload.reservations)
    return bool(status.job_processes or status.workload.total > status.workload.reservations)


def save_baseline(server: Any) -> None:
    _require_health(_status(server))
    _call(api.save_baseline, server, _BASELINE, cold_copy=False)
    _log.info("pbsreset: saved this state as baseline %s", _BASELINE)


def delete_baseline() -> None:
    with suppress(PbsResetError):  # A test may have deleted it, or broken the installation.
        api.delete_baseline(_BASELINE, scheduler="openpbs")


def drift(server: Any) -> list[str]:
    """The differences from the baseline, if undoing them does what PTL would, and sooner."""
    lines = _call(api.diff_baseline, server, _BASELINE)
    if len(lines) > _MOST_DIFFERENCES:
        raise Refused(f"PTL is faster at undoing {counted(len(lines), 'change')}")
    if kept := next(filter(_KEPT_BY_PTL.match, lines), None):
        raise Refused(f"PTL keeps this change for later tests: {kept}")
    if any("PBS_DAEMON_SERVICE_USER" in line for line in lines):
        # Leave it to PTL, which also gives the scheduler's folders back to root.
        raise Refused("the scheduler's user was changed in pbs.conf")
    if "Hot_Start" in "".join(_qmgr(server, "list server server_state")["out"]):
        # Leave it to PTL, whose restart of the server ends that state.
        raise Refused("the server is in a hot start, during which it schedules no job")
    return lines


def return_to_baseline(suite: Any) -> None:
    server = suite.server
    if len(server.schedulers) > 1:
        server.delete_sched_config()  # It also removes their folders.
    lines = drift(server)
    for mom in suite.moms.values():
        _rewrite_config(mom, lines, suite.conf)
    _reset(server, _REVERT_SECONDS, baseline=_BASELINE)
    _renew_queue(server)


def _renew_queue(server: Any) -> None:
    """As PTL does. A queue that has run a job shows resources_assigned for as long as it exists."""
    for directive in _NEW_QUEUE:
        done = _qmgr(server, directive)
        if done["rc"]:
            raise Refused(f"workq could not be made anew: {' '.join(done['err'])}")


def _qmgr(server: Any, directive: str) -> Any:
    """Not through PTL's `manager`, which would change what its objects have cached."""
    qmgr = os.path.join(server.pbs_conf["PBS_EXEC"], "bin", "qmgr")
    return server.du.run_cmd(cmd=[qmgr, "-c", directive], logerr=False)


def _rewrite_config(mom: Any, lines: list[str], parameters: dict[str, Any]) -> None:
    """As PTL does, so that the MoM keeps the same options: SIGHUP does not take all back."""
    files = [line.partition(":")[0].partition(" on ") for line in lines]
    changed = {name for name, _, host in files if host.partition(".")[0] == mom.shortname}
    # To drop vnodes PTL restarts the MoM, which then forgets everything.
    if "mom_priv/config" in changed and not any("config.d/" in name for name in changed):
        mom.config = {}
        clients = {"$clienthost": parameters["clienthost"]} if "clienthost" in parameters else {}
        mom.apply_config({**mom.dflt_config, **clients})


def _reset(server: Any, seconds: float, **scope: Any) -> None:
    report = _call(api.reset, server, _STRATEGY, timeout=seconds, **scope)
    ptl_account.current.resets += 1
    for line in (report, *report.drift, *report.warnings):
        _log.info("pbsreset: %s", line)


def _status(server: Any) -> Status:
    return _call(api.status, server)


def _require_health(status: Status) -> None:
    """A reset would start a daemon that the test has stopped on purpose, and PTL would not."""
    if status.problems:
        raise Refused(f"{status.problems[0].part}: {status.problems[0].message}")
    if not status.ok:
        raise Refused(f"cannot look at {', '.join(status.uninspected_hosts) or 'a host'}")


def _call(function: Callable[..., _Result], server: Any, *given: Any, **named: Any) -> _Result:
    began = time.monotonic()
    try:
        _check_same_server(server)
        target = {"scheduler": "openpbs", "server": server.hostname, "timeout": _TIMEOUT_SECONDS}
        return function(*given, **{**target, **named})
    finally:
        ptl_account.current.seconds += time.monotonic() - began


def _check_same_server(server: Any) -> None:
    if os.geteuid() != 0:
        raise Refused("pbsreset needs root")
    try:
        settings = conf.load()
        name, home = settings.server, settings.home
    except (OSError, KeyError, ValueError) as error:
        raise Refused(f"pbs.conf cannot be used: {error}") from None
    if name.partition(".")[0].lower() != server.shortname.lower():
        raise Refused(f"pbs.conf calls the server {name}, and PTL calls it {server.shortname}")
    if home != os.path.realpath(server.pbs_conf["PBS_HOME"]):
        raise Refused(f"the test's server is not the one in {home}")

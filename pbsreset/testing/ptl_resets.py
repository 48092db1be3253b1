"""pbsreset's calls on the server of a PTL suite. Each says whether it did the work, or PTL must."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Literal

from pbsreset import api
from pbsreset.core.options import Target
from pbsreset.errors import PbsResetError, Refused
from pbsreset.results import Status

_BASELINE = "ptl-drop-in"
# PTL deletes by force too. And a named strategy never gives way to one that would move the logs.
_STRATEGY = "fast-kill"
# PTL's own way must still fit into the time allowed for a test.
_TIMEOUT_SECONDS = 120.0

_log = logging.getLogger("ptl.pbsreset")


def removed(only: Literal["jobs", "reservations"], server: Any) -> bool:
    with _giving_way(f"cleanup_{only}"):
        status = _healthy(server)
        assert status.workload
        if status.workload.reservations if only == "reservations" else _has_jobs(status):
            _reset(server, only=only)
        return True
    return False


def _has_jobs(status: Status) -> bool:
    workload = status.workload
    return bool(status.job_processes or (workload and workload.total > workload.reservations))


def saved_baseline(server: Any) -> bool:
    with _giving_way("the reverts"):
        _healthy(server)
        api.save_baseline(_BASELINE, cold_copy=False, **_target(server))
        _log.info("pbsreset: saved this state as baseline %s", _BASELINE)
        return True
    return False


def delete_baseline(server: Any) -> None:
    with suppress(Refused):  # A test may have deleted it.
        api.delete_baseline(_BASELINE, **_target(server))


def returned_to_baseline(server: Any) -> bool:
    if len(server.schedulers) > 1:
        server.delete_sched_config()  # It also removes their folders.
    with _giving_way("the reverts"):
        _reset(server, baseline=_BASELINE)
        return True
    return False


def _reset(server: Any, **scope: Any) -> None:
    report = api.reset(_STRATEGY, **scope, **_target(server))
    _log.info("pbsreset: %s", report)
    for line in (*report.drift, *report.warnings):
        _log.info("pbsreset: %s", line)


def _healthy(server: Any) -> Status:
    """A reset would start a daemon that the test has stopped on purpose, and PTL would not."""
    if os.geteuid() != 0:
        raise Refused("this needs root")
    status = api.status(**_target(server))
    if os.path.realpath(status.home) != os.path.realpath(server.pbs_conf["PBS_HOME"]):
        raise Refused(f"the test's server is not the one in {status.home}")
    if not status.ok:
        raise Refused(str(status.problems[0]) if status.problems else "a host does not answer")
    return status


def _target(server: Any) -> Target:
    return {"scheduler": "openpbs", "server": server.hostname, "timeout": _TIMEOUT_SECONDS}


@contextmanager
def _giving_way(task: str) -> Iterator[None]:
    try:
        yield
    except PbsResetError as error:
        _log.warning("pbsreset leaves %s to PTL: %s", task, error)

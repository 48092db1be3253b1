"""Returns a PTL suite's server, and what PTL's objects cache of it, to the baseline.

A PbsResetError from any of these functions means that PTL must do the work itself.
"""

from __future__ import annotations

import logging
import os
import pickle
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from copy import copy, deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar, cast

from pbsreset import api
from pbsreset.baselines.differences import Difference
from pbsreset.core import inspection
from pbsreset.core.installation import opened
from pbsreset.core.options import Target, request_for
from pbsreset.errors import PbsResetError, Refused, TimedOut
from pbsreset.ptl import account
from pbsreset.results import ProblemKind, Report, Status, counted
from pbsreset.schedulers.openpbs.onhost import conf
from pbsreset.toolkit.onhost import files, procfs
from pbsreset.transport.deadline import Deadline

_BASELINE = "ptl-drop-in"
# PTL deletes by force too. Naming the strategy rules out those that would move the logs away.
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

_log = logging.getLogger("ptl.pbsreset")
_Result = TypeVar("_Result")
_CATALOGUES = ("queues", "nodes", "hooks", "pbshooks", "resources")
_FIELDS = (
    "attributes",
    "pbs_conf",
    # The server's.
    "default_queue",
    "_Wrappers__special_attr",
    # A MoM's.
    "config",
    # A scheduler's.
    "sched_config",
    "_sched_config_comments",
    "_config_order",
    "sched_config_file",
    "resource_group",
    "resource_group_file",
    "fairshare_tree",
    "holidays_obj",
    "holidays_file",
    "dedicated_time",
    "dedicated_time_as_str",
    "dedicated_time_file",
)
_PRIVILEGED_PORTS = range(512, 1024)
# Enough for most tests.
_FEWEST_FREE_PORTS = 128
# A closed connection stays in TIME_WAIT, and keeps its port, for a minute.
_HOLD_SECONDS = 65.0


class SchedulerLooped(Exception):
    """A clean-up has restarted a looping pbs_sched, for whose cycle PTL's would wait in vain."""


def remove(only: Literal["jobs", "reservations"], server: Any) -> bool:
    """Remove all jobs or all reservations, and return whether PBS is healthy.

    If there is nothing to remove, an unhealthy PBS is no error.
    """
    status = _status(server)
    if not status.workload or status.uninspected_hosts or _has(only, status) or _loops(status):
        _require_health(status)
        schedulers = _scheduler_pids(server)
        report = _reset(server, _TIMEOUT_SECONDS, only=only)
        was_restarted = report.repaired and _scheduler_pids(server) != schedulers
        # PTL waits only for a scheduler that it has to switch off.
        if was_restarted and "True" in "".join(
            _qmgr(server, "list sched @default scheduling")["out"]
        ):
            raise SchedulerLooped("; ".join(report.repaired))
    return status.ok


def end_scheduler_loops(server: Any) -> None:
    """After PTL's own reverts, which start dead daemons but overlook a pbs_sched that loops."""
    with suppress(PbsResetError):
        status = _status(server)
        # With its reverts off, a class may keep jobs from one test to the next.
        if _loops(status) and not _has("jobs", status):
            _reset(server, _TIMEOUT_SECONDS, only="jobs")


def _loops(status: Status) -> bool:
    return any(problem.kind is ProblemKind.LOOPING for problem in status.problems)


def _scheduler_pids(server: Any) -> set[str]:
    locks = Path(server.pbs_conf["PBS_HOME"]).glob("sched_priv*/sched.lock")
    return {files.text(str(lock)) for lock in locks}


def _has(only: str, status: Status) -> bool:
    assert status.workload
    if only == "reservations":
        return bool(status.workload.reservations)
    return bool(status.job_processes or status.workload.total > status.workload.reservations)


def save_baseline(server: Any) -> None:
    _require_health(_status(server))
    _call(api.save_baseline, server, _BASELINE, cold_copy=False)
    _log.info("pbsreset: saved this state as baseline %s", _BASELINE)


def store_revert(file: Path, server: Any, reverted: Reverted) -> None:
    """Keep the baseline and `reverted` for other hosts. They do without if that fails."""
    with suppress(PbsResetError, OSError), tempfile.TemporaryDirectory() as folder:
        exported = Path(folder, "baseline")
        _call(api.export_baseline, server, _BASELINE, exported)
        files.write(str(file), pickle.dumps((exported.read_bytes(), reverted)), 0o600)


def load_revert(file: Path, server: Any) -> Reverted | None:
    """Make the stored baseline this host's. Only root can write the file, so pickle is safe."""
    unusable = (PbsResetError, OSError, EOFError, pickle.UnpicklingError)
    with suppress(*unusable), tempfile.TemporaryDirectory() as folder:
        exported = Path(folder, "baseline")
        text, reverted = pickle.loads(file.read_bytes())
        exported.write_bytes(text)
        _call(api.import_baseline, server, _BASELINE, exported)
        return cast(Reverted, reverted)
    return None


def delete_baseline() -> None:
    with suppress(PbsResetError):  # A test may have deleted it, or broken the installation.
        api.delete_baseline(_BASELINE, scheduler="openpbs")


def drift(server: Any) -> list[Difference]:
    """The differences from the baseline, if undoing them does what PTL would, and sooner."""
    differences = _call(_differences, server)
    if len(differences) > _MOST_DIFFERENCES:
        raise Refused(f"PTL is faster at undoing {counted(len(differences), 'change')}")
    if kept := next(filter(_is_kept_by_ptl, differences), None):
        raise Refused(f"PTL keeps this change for later tests: {kept}")
    if any(_changes_pbs_conf(one, "PBS_DAEMON_SERVICE_USER") for one in differences):
        # Leave it to PTL, which also gives the scheduler's folders back to root.
        raise Refused("the scheduler's user was changed in pbs.conf")
    if "Hot_Start" in "".join(_qmgr(server, "list server server_state")["out"]):
        # Leave it to PTL, whose restart of the server ends that state.
        raise Refused("the server is in a hot start, during which it schedules no job")
    return differences


def _differences(**target: Any) -> list[Difference]:
    with opened(request_for(cast(Target, target))) as installation:
        return cast(list[Difference], inspection.diff_baseline(installation, _BASELINE))


def _is_kept_by_ptl(difference: Difference) -> bool:
    """Whether PTL's own revert leaves this as it is, so that later tests may count on it."""
    kind, key = difference.kind, difference.key
    if kind == "server":
        return key.startswith("pbs_license_") or key in ("power_provisioning", "provision_enable")
    if kind == "file":
        is_environment = difference.name.endswith("pbs_environment")
        return is_environment or _changes_pbs_conf(difference, "PBS_EXEC", "PBS_SCP")
    return kind == "pbshook" or (difference.section == "hook pbs_cgroups" and key != "enabled")


def _changes_pbs_conf(difference: Difference, *settings: str) -> bool:
    if (difference.kind, difference.name) != ("file", "pbs.conf"):
        return False
    lines = difference.added_lines + difference.removed_lines
    return any(f"{setting}=" in line for line in lines for setting in settings)


def return_to_baseline(suite: Any, nodes: list[str]) -> None:
    """`nodes` is what `node_order` gave at the baseline."""
    server = suite.server
    if len(server.schedulers) > 1:
        server.delete_sched_config()  # It also removes their folders.
    differences = drift(server)
    for mom in suite.moms.values():
        _rewrite_config(mom, differences, suite.conf)
    _reset(server, _REVERT_SECONDS, baseline=_BASELINE)
    if nodes[1:] and node_order(server) != nodes:
        raise Refused("a node was made again, and so has lost its place among the nodes")
    _renew_queue(server)


def node_order(server: Any) -> list[str]:
    """The scheduler fills them in this order, so it decides where a job's first chunk runs."""
    lines = _qmgr(server, "list node @default Mom")["out"]
    return [line.removeprefix("Node ") for line in lines if line.startswith("Node ")]


def _renew_queue(server: Any) -> None:
    """Delete and create workq, as PTL does.

    A queue that has run a job shows resources_assigned for as long as it exists.
    """
    for directive in _NEW_QUEUE:
        done = _qmgr(server, directive)
        if done["rc"]:
            raise Refused(f"workq could not be made anew: {' '.join(done['err'])}")


def _qmgr(server: Any, directive: str) -> Any:
    """Not through PTL's `manager`, which would change what its objects have cached."""
    qmgr = os.path.join(server.pbs_conf["PBS_EXEC"], "bin", "qmgr")
    return server.du.run_cmd(cmd=[qmgr, "-c", directive], logerr=False)


def _rewrite_config(mom: Any, differences: list[Difference], parameters: dict[str, Any]) -> None:
    """Rewrite the MoM's config as PTL does, since SIGHUP does not reset every option."""
    changed = {
        one.name for one in differences if one.host and one.host.partition(".")[0] == mom.shortname
    }
    # To drop vnodes PTL restarts the MoM, which then forgets everything.
    if "mom_priv/config" in changed and not any("config.d/" in name for name in changed):
        mom.config = {}
        clients = {"$clienthost": parameters["clienthost"]} if "clienthost" in parameters else {}
        mom.apply_config({**mom.dflt_config, **clients})


def _reset(server: Any, seconds: float, **scope: Any) -> Report:
    report = _call(api.reset, server, _STRATEGY, timeout=seconds, **scope)
    account.current.resets += 1
    account.current.repairs += [
        f"in or after {account.last_test}: {one}" for one in report.repaired
    ]
    for line in (report, *report.drift, *report.repaired, *report.warnings):
        _log.info("pbsreset: %s", line)
    return report


def _status(server: Any) -> Status:
    return _call(api.status, server)


def _require_health(status: Status) -> None:
    """Refuse if a daemon is down: the test may have stopped it, and a reset would start it."""
    for problem in status.problems:
        if problem.kind is not ProblemKind.LOOPING:
            raise Refused(f"{problem.part}: {problem.message}")
    if status.uninspected_hosts or not (status.ok or status.problems):
        raise Refused(f"cannot look at {', '.join(status.uninspected_hosts) or 'a host'}")


def _call(function: Callable[..., _Result], server: Any, *given: Any, **named: Any) -> _Result:
    began = time.monotonic()
    try:
        _check_same_server(server)
        target = {"scheduler": "openpbs", "server": server.hostname, "timeout": _TIMEOUT_SECONDS}
        return function(*given, **{**target, **named})
    finally:
        account.current.seconds += time.monotonic() - began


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


class Caches:
    """What PTL's objects remember of the installation, so that it can be put back with the rest.

    Asking PBS again would cost more than the reset: qstat alone sleeps for 200 ms.
    Each class has new objects for the daemons, so all is kept by role, and not by object.
    """

    def __init__(self, suite: Any) -> None:
        self._daemons = {role: _fields(daemon) for role, daemon in _daemons(suite).items()}
        self._catalogues = {
            kind: {
                name: (_detached(one), _fields(one))
                for name, one in getattr(suite.server, kind).items()
            }
            for kind in _CATALOGUES
        }

    def put_back(self, suite: Any) -> None:
        for role, daemon in _daemons(suite).items():
            _assign(daemon, self._daemons[role])
        for kind, content in self._catalogues.items():
            catalogue = getattr(suite.server, kind)
            catalogue.clear()
            for name, (original, fields) in content.items():
                catalogue[name] = entity = copy(original)
                vars(entity).update(deepcopy(fields))
                if hasattr(entity, "server"):
                    entity.server = suite.server


@dataclass(frozen=True)
class Reverted:
    """What goes with the baseline that was saved after PTL's own revert."""

    inputs: str
    """What that revert depended on."""
    caches: Caches
    nodes: list[str]


def _detached(entity: Any) -> Any:
    """A copy without its server, which belongs to one class of tests."""
    entity = copy(entity)
    if hasattr(entity, "server"):
        entity.server = None
    return entity


def _daemons(suite: Any) -> dict[str, Any]:
    return {
        "server": suite.server,
        "scheduler": suite.server.schedulers["default"],
        **{f"mom {name}": suite.moms[name] for name in suite.moms},
        **{f"comm {name}": suite.comms[name] for name in suite.comms},
    }


def _fields(owner: Any) -> dict[str, Any]:
    return {name: deepcopy(getattr(owner, name)) for name in _FIELDS if hasattr(owner, name)}


def _assign(owner: Any, fields: dict[str, Any]) -> None:
    for name, value in deepcopy(fields).items():
        present = getattr(owner, name, None)
        if isinstance(present, dict) and isinstance(value, dict):
            _refill(present, value)
        else:
            setattr(owner, name, value)


def _refill(shared: dict[str, Any], content: dict[str, Any]) -> None:
    """In place, since several of PTL's objects hold the same dictionary."""
    shared.clear()
    shared.update(content)


def are_ports_short(taken: list[procfs.TcpSocket]) -> bool:
    """Whether these sockets leave too few ports free, and waiting would free enough."""
    free = set(_PRIVILEGED_PORTS) - {port for port, _ in taken}
    free_soon = set(_PRIVILEGED_PORTS) - {
        port for port, state in taken if state != procfs.TCP_TIME_WAIT
    }
    return len(free) < _FEWEST_FREE_PORTS <= len(free_soon)


def wait_for_free_ports() -> None:
    """Keep a quick run of tests from using up the privileged ports.

    Each PBS command takes one of 512 for a minute. When none is free, the command sleeps for up to
    35 s, which in the middle of a test can change its verdict.
    """
    with suppress(TimedOut):
        for waited in Deadline(_HOLD_SECONDS).poll("privileged ports"):
            if not are_ports_short(procfs.tcp_sockets()):
                account.current.port_seconds += waited
                return
    account.current.port_seconds += _HOLD_SECONDS

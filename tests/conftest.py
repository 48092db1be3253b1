"""Options, markers and fixtures for all tests. Only --real lets one reach a real scheduler."""

import os
from contextlib import nullcontext
from importlib import import_module

import pytest

pytest.register_assert_rewrite("tests.labs", "tests.faults.scene", "pbsreset.testing.contract")

from pbsreset.testing import PrivateScheduler  # noqa: E402
from pbsreset.testing.contract.running import ContractPlugin  # noqa: E402
from tests.labs import shape_of, unmarked  # noqa: E402
from tests.labs.playground import Playground  # noqa: E402

_MARKERS = [
    "openpbs: needs OpenPBS or its stand-in",
    "real(*names): needs --real, with one of these schedulers if any are named",
    "isolation: needs --isolation",
    "systemd: needs --systemd",
    "standin: skipped under --real",
]
# --brief runs a test's first case with fast-kill in its name, or else its first case.
# These tests ask for another name, so that the other strategies are covered too.
_BRIEF_CASES = {
    "test_a_dry_run_changes_nothing_and_prints_the_real_steps": "qdel",
    "test_a_process_that_outlived_its_finished_job_goes": "qdel",
    "test_plain_jobs_go": "qdel",
    "test_forged_evidence_gets_nobody_killed": "qdel",
    "test_a_periodic_hook_in_mid_run_is_stopped": "qdel",
    "test_jobs_go_and_the_report_names_the_hosts": "qdel",
    "test_auto_gives_up_slow_deletes_only_for_a_usable_copy": "restore",
    "test_an_unreachable_host_is_named_and_a_later_run_finishes": "wipe",
    "test_dead_or_frozen_moms_on_other_hosts_are_repaired": "STOP",
    "test_jobs_that_take_their_dependents_along_may_be_in_lists": "True",
}
_SCHEDULER_VARIABLES = ("PBS_", "PBSRESET_", "TORQUE", "CONDOR_", "_CONDOR_", "_condor_", "SLURM")
_LOCATIONS = ("PBS_CONF_FILE", "PBS_SERVER_HOME", "CONDOR_CONFIG", "SLURM_CONF")


def pytest_addoption(parser):
    parser.addoption(
        "--real",
        choices=["openpbs", "torque", "htcondor", "slurm"],
        help="test this host's scheduler, DESTROYING its jobs and configuration",
    )
    parser.addoption(
        "--private",
        action="store_true",
        help="with --real: start a private one for each process, in place of this host's",
    )
    parser.addoption(
        "--stock-timing", action="store_true", help="do not shorten the real scheduler's pauses"
    )
    parser.addoption("--systemd", action="store_true", help="this is the guest of --guest")
    parser.addoption(
        "--through-sudo", action="store_true", help="with --systemd: reset as a user, with --sudo"
    )
    parser.addoption(
        "--cluster", action="store_true", help="give the real Slurm three nodes and accounting"
    )
    parser.addoption("--isolation", action="store_true", help="also test isolated hosts, as root")
    parser.addoption(
        "--brief", action="store_true", help="run one case of each test that needs a scheduler"
    )
    parser.addoption("--long", action="store_true", help="also run the tests that take minutes")


def _make_lab(config):
    real = config.getoption("--real")
    if config.getoption("--systemd") and real in ("slurm", "htcondor"):
        return import_module("tests.labs.systemd").LABS[real](config.getoption("--through-sudo"))
    return import_module(f"tests.labs.{real or 'standin'}").LAB()


def pytest_configure(config):
    is_shared = config.getoption("--real") and not config.getoption("--private")
    if is_shared and config.getoption("numprocesses", None):
        raise pytest.UsageError("tests cannot share one real scheduler; drop -n, or add --private")
    plugin = ContractPlugin(lambda: _make_lab(config), config.getoption("--long"))
    config.pluginmanager.register(plugin)
    for marker in _MARKERS:
        config.addinivalue_line("markers", marker)


def _reason_to_skip(item):
    real = item.config.getoption("--real")
    if item.get_closest_marker("thorough") and not (real or item.config.getoption("--long")):
        return "needs --long"
    if item.get_closest_marker("isolation") and not item.config.getoption("--isolation"):
        return "needs --isolation"
    if item.get_closest_marker("systemd") and not item.config.getoption("--systemd"):
        return "needs --guest"
    if item.get_closest_marker("standin") and real:
        return "runs only without --real"
    if item.get_closest_marker("openpbs") and real not in (None, "openpbs"):
        return "is about OpenPBS"
    for marker in item.iter_markers("real"):
        if not real or (marker.args and real not in marker.args):
            return f"needs --real {' or '.join(marker.args)}".strip()
    return None


def _brief_case(test, cases):
    wanted = _BRIEF_CASES.get(test, "fast-kill")
    return next((case for case in cases if wanted in case.name.partition("[")[2]), cases[0])


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    cases = {}
    for item in items:
        if reason := _reason_to_skip(item):
            item.add_marker(pytest.mark.skip(reason=reason))
        if "lab" in item.fixturenames and not item.get_closest_marker("skip"):
            cases.setdefault(item.nodeid.partition("[")[0], []).append(item)
    for test, its_cases in cases.items() if config.getoption("--brief") else ():
        its_cases.remove(_brief_case(test.rpartition("::")[2], its_cases))
        for item in its_cases:
            item.add_marker(pytest.mark.skip(reason="left out by --brief"))


@pytest.fixture(scope="session", autouse=True)
def _real_schedulers_out_of_reach(request, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        if not request.config.getoption("--real"):
            for name in [name for name in os.environ if name.startswith(_SCHEDULER_VARIABLES)]:
                patch.delenv(name)
            for name in _LOCATIONS:
                patch.setenv(name, str(tmp_path_factory.getbasetemp() / "no-scheduler"))
        yield


@pytest.fixture(scope="session", autouse=True)
def _private_scheduler(request):
    real = request.config.getoption("--real")
    is_wanted = real and request.config.getoption("--private")
    options = {"stock_timing": request.config.getoption("--stock-timing")}
    options |= shape_of(real, request.config.getoption("--cluster"))
    with PrivateScheduler(real, **options) if is_wanted else nullcontext():
        yield


@pytest.fixture
def toy(tmp_path):
    return Playground(tmp_path)


@pytest.fixture
def guarded(lab):
    """The lab's command heeds the signs of production, as it would not on a throw-away host."""
    lab.command = unmarked.command(lab)

"""What every pytest run loads: the settings, the fixtures and the summary.

It stays light, and uses nothing that pytest 6 lacks, since runs that never ask load it too.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from pbsreset.testing.clean import CleanPbs
    from pbsreset.testing.pytest_run import PytestResets

SWITCHES = {
    "pbsreset": "reset the batch scheduler around every test",
    "pbsreset_sudo": "reset through `sudo -n`, which grants root; the tests stay your own",
    "pbsreset_server_only": "reset through the server, and do not inspect other hosts",
    "pbsreset_private": "give each pytest process a scheduler of its own",
}
SETTINGS = {
    "pbsreset_scope": "all (default), or own: only your jobs that are newer than the run",
    "pbsreset_baseline": "a baseline or exported file to start from (default: the run's beginning)",
    "pbsreset_strategy": "the strategy of each reset (default: auto)",
    "pbsreset_missing": "with no scheduler installed: error (default), skip, or run",
    "pbsreset_scheduler": "which scheduler to reset (default: the one installed)",
    "pbsreset_server": "the server's name; needed when it has other hosts",
    "pbsreset_remote_command": "how to reach other execution hosts (default: ssh)",
    "pbsreset_timeout": "the seconds allowed for each reset",
    "pbsreset_private_cpus": "how many CPUs a private scheduler offers",
}
LAYER_FIXTURES = frozenset({"clean_pbs_module", "clean_pbs_class"})
FIXTURES = LAYER_FIXTURES | {"clean_pbs"}
_RUN, _CONTROLLER = "pbsreset-run", "pbsreset-controller"
_OLDEST_PYTEST = 7
_MOST_LINES = 10


def pytest_addoption(parser: pytest.Parser) -> None:
    for name, meaning in SWITCHES.items():
        parser.addini(name, meaning, "bool", default=False)
    for name, meaning in SETTINGS.items():
        parser.addini(name, meaning)
    add = parser.getgroup("pbsreset", "resetting a batch scheduler").addoption
    add("--pbsreset", action="store_true", default=None, help="reset around every test")
    add("--no-pbsreset", action="store_false", default=None, dest="pbsreset", help="never reset")
    add("--pbsreset-keep", action="store_true", help="stop at the first failure, and do not reset")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "pbsreset(strategy): reset the batch scheduler around this test, unless given False",
    )
    if config.getoption("pbsreset_keep"):
        config.option.maxfail = 1


@pytest.hookimpl(tryfirst=True)
def pytest_collection(session: pytest.Session) -> None:
    # The process that hands tests to xdist's workers imports none of them.
    if session.config.pluginmanager.has_plugin("dsession"):
        from pbsreset.testing.pytest_workers import Controller

        session.config.pluginmanager.register(Controller(session), _CONTROLLER)
    elif is_on(session.config, "pbsreset_private"):
        _run(session).before_collection()


def pytest_collection_finish(session: pytest.Session) -> None:
    if is_on(session.config, "pbsreset_private") or any(map(asks, session.items)):
        _run(session).after_collection()


@pytest.fixture(autouse=True)
def _pbsreset(request: pytest.FixtureRequest) -> None:
    # Being automatic, this comes before the test's other fixtures, and does not undo their work.
    run = request.config.pluginmanager.get_plugin(_RUN)
    if asks(request.node) or (run and run.layers.are_open and not is_exempt(request.node)):
        _run(request.session).guard(request.node)


@pytest.fixture
def clean_pbs(request: pytest.FixtureRequest) -> CleanPbs:
    """The test starts from a known state of the batch scheduler, and is cleaned up after."""
    run = _run(request.session)
    return run.switched_off if is_exempt(request.node) else run.guard(request.node)


@pytest.fixture(scope="module")
def clean_pbs_module(request: pytest.FixtureRequest) -> Iterator[CleanPbs]:
    """What a module fixture that asks for this sets up is what the module's tests start from."""
    yield from _run(request.session).layers.scope()


@pytest.fixture(scope="class")
def clean_pbs_class(request: pytest.FixtureRequest) -> Iterator[CleanPbs]:
    """What a class fixture that asks for this sets up is what the class's tests start from."""
    yield from _run(request.session).layers.scope()


def pytest_terminal_summary(terminalreporter: Any) -> None:
    reports = [
        report
        for group in terminalreporter.stats.values()
        for report in group
        if hasattr(report, "pbsreset")
    ]
    resets, seconds = (sum(one.pbsreset[key] for one in reports) for key in ("resets", "seconds"))
    warnings = {text for report in reports for text in report.pbsreset["warnings"]}
    for plugin in map(terminalreporter.config.pluginmanager.get_plugin, (_RUN, _CONTROLLER)):
        warnings.update(plugin.last_warnings if plugin else ())
    if not (resets or warnings):
        return
    terminalreporter.section("pbsreset")
    terminalreporter.line(f"{resets} reset{'s' * (resets != 1)} in {seconds:.2f} s")
    for warning in sorted(warnings):
        terminalreporter.line(f"warning: {warning}", yellow=True)
    for report in sorted(reports, key=lambda report: str(report.nodeid)):
        if leaks := report.pbsreset["leaks"]:
            terminalreporter.line(f"{report.nodeid} left:")
            for leak in leaks[:_MOST_LINES]:
                terminalreporter.line(f"  {leak}")
            if rest := leaks[_MOST_LINES:]:
                terminalreporter.line(f"  and {len(rest)} more")


def asks(item: pytest.Item) -> bool:
    return not is_exempt(item) and bool(
        FIXTURES.intersection(getattr(item, "fixturenames", ()))
        or item.get_closest_marker("pbsreset")
        or item.config.getoption("pbsreset")
        or is_on(item.config, "pbsreset")
    )


def is_exempt(item: pytest.Item) -> bool:
    marker = item.get_closest_marker("pbsreset")
    return item.config.getoption("pbsreset") is False or bool(marker and marker.args == (False,))


def is_on(config: pytest.Config, switch: str) -> bool:
    try:
        return bool(config.getini(switch))
    except (TypeError, ValueError) as error:
        raise pytest.UsageError(f"the setting {switch} takes true or false: {error}") from None


def _run(session: pytest.Session) -> PytestResets:
    if int(pytest.__version__.partition(".")[0]) < _OLDEST_PYTEST:
        raise pytest.UsageError(
            f"pbsreset needs pytest {_OLDEST_PYTEST} or later, and this is {pytest.__version__}"
        )
    from pbsreset.testing.pytest_run import PytestResets

    plugins = session.config.pluginmanager
    if not plugins.has_plugin(_RUN):
        plugins.register(PytestResets(session), _RUN)
    run = plugins.get_plugin(_RUN)
    assert isinstance(run, PytestResets)
    return run

"""What every pytest run loads: the first hooks, the fixtures and the summary.

It stays light, and uses nothing that pytest 6 lacks, since runs that never ask load it too.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any, cast

import pytest

from pbsreset.testing.pytest import options

if TYPE_CHECKING:
    from pbsreset.testing.clean_pbs import CleanPbs
    from pbsreset.testing.pytest.layers import Layers
    from pbsreset.testing.pytest.run import Run

_RUN, _LAYERS, _CONTROLLER = "pbsreset-run", "pbsreset-layers", "pbsreset-controller"
_OLDEST_PYTEST = 7
_MOST_LINES = 10


def pytest_addoption(parser: pytest.Parser) -> None:
    options.add_to(parser)


def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    _prepare_environment(early_config)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "pbsreset(strategy): reset the batch scheduler around this test, unless given False",
    )
    if config.getoption("pbsreset_keep"):
        config.option.maxfail = 1
    # The hook above is never called if it is a conftest.py that loads this plugin.
    if not config.pluginmanager.has_plugin(_RUN):
        _prepare_environment(config)


def _prepare_environment(config: pytest.Config) -> None:
    """Before any conftest.py, which may copy the environment or load a client library."""
    if options.is_on(config, "pbsreset_private"):
        _run(config).start_private()
    # A bad setting fails the tests that ask, and no other.
    with suppress(pytest.UsageError):
        is_off = getattr(config.known_args_namespace, "pbsreset", None) is False
        if "own" in options.text_of(config, "pbsreset_scope").lower() and not is_off:
            _run(config).tag_jobs()


@pytest.hookimpl(tryfirst=True)
def pytest_collection(session: pytest.Session) -> None:
    if session.config.pluginmanager.has_plugin("dsession"):
        from pbsreset.testing.pytest.workers import Controller

        session.config.pluginmanager.register(Controller(session), _CONTROLLER)


def pytest_collection_finish(session: pytest.Session) -> None:
    if session.config.pluginmanager.has_plugin(_RUN) or any(map(options.asks, session.items)):
        _run(session.config).after_collection(session.items)


@pytest.fixture(autouse=True)
def _pbsreset(request: pytest.FixtureRequest) -> None:
    # Being automatic, this comes before the test's other fixtures, and does not undo their work.
    config, item = request.config, request.node
    is_loaded = config.pluginmanager.has_plugin(_RUN)
    is_layered = is_loaded and _layers(config).cover_every_test and not options.is_exempt(item)
    if options.asks(item) or is_layered:
        _run(config).guard(item)
    elif is_loaded:
        _run(config).hand_over()


@pytest.fixture
def clean_pbs(request: pytest.FixtureRequest) -> CleanPbs:
    """The test starts from a known state of the batch scheduler, and is cleaned up after."""
    return _run(request.config).guard(request.node)


@pytest.fixture(scope="session")
def clean_pbs_session(request: pytest.FixtureRequest) -> Iterator[CleanPbs]:
    """What a session fixture that asks for this sets up lasts for the whole run."""
    yield from _layers(request.config).scope(request)


@pytest.fixture(scope="module")
def clean_pbs_module(request: pytest.FixtureRequest) -> Iterator[CleanPbs]:
    """What a module fixture that asks for this sets up is what the module's tests start from."""
    yield from _layers(request.config).scope(request)


@pytest.fixture(scope="class")
def clean_pbs_class(request: pytest.FixtureRequest) -> Iterator[CleanPbs]:
    """What a class fixture that asks for this sets up is what the class's tests start from."""
    yield from _layers(request.config).scope(request)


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


def _run(config: pytest.Config) -> Run:
    if int(pytest.__version__.partition(".")[0]) < _OLDEST_PYTEST:
        raise pytest.UsageError(
            f"pbsreset needs pytest {_OLDEST_PYTEST} or later, and this is {pytest.__version__}"
        )
    from pbsreset.testing.pytest.layers import Layers
    from pbsreset.testing.pytest.run import Run

    plugins = config.pluginmanager
    if not plugins.has_plugin(_RUN):
        plugins.register(run := Run(config), _RUN)
        plugins.register(Layers(run), _LAYERS)
    return cast(Run, plugins.get_plugin(_RUN))


def _layers(config: pytest.Config) -> Layers:
    _run(config)
    return cast("Layers", config.pluginmanager.get_plugin(_LAYERS))

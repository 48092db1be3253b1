"""What every pytest run loads: the settings, the fixture and the summary. It stays light."""

from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from pbsreset.testing.clean import CleanPbs
    from pbsreset.testing.pytest_run import PytestResets

_SETTINGS = {
    "baseline": "the baseline that tests start from (default: the state that the run began with)",
    "strategy": "the strategy of each reset (default: auto)",
    "scheduler": "which scheduler to reset (default: the one installed)",
    "server": "the server's name; needed when it has other hosts",
    "remote_command": "how to reach other execution hosts (default: ssh)",
    "timeout": "the seconds allowed for each reset",
}
_RUN = pytest.StashKey["PytestResets"]()
_MOST_LINES_PER_TEST = 10


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addini("pbsreset", "reset the batch scheduler around every test", "bool", default=False)
    for name, meaning in _SETTINGS.items():
        parser.addini(f"pbsreset_{name}", meaning)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "pbsreset(strategy): reset the batch scheduler around this test, in this way"
    )


def pytest_collection_finish(session: pytest.Session) -> None:
    # A worker collects every test, and cannot know whether it will be given one that asks.
    if not hasattr(session.config, "workerinput") and any(map(_asks, session.items)):
        _run(session)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    if _asks(item):
        _run(item.session)


@pytest.fixture(autouse=True)
def _pbsreset(request: pytest.FixtureRequest) -> None:
    # Being automatic, this comes before the test's other fixtures, and does not undo their work.
    if _asks(request.node):
        _run(request.session).guard(request.node)


@pytest.fixture
def clean_pbs(request: pytest.FixtureRequest) -> "CleanPbs":
    """The test starts from a known state of the batch scheduler, and is cleaned up after."""
    return _run(request.session).guard(request.node)


def pytest_terminal_summary(terminalreporter: Any) -> None:
    reports = [
        report
        for group in terminalreporter.stats.values()
        for report in group
        if hasattr(report, "pbsreset")
    ]
    if not any(report.pbsreset["resets"] for report in reports):
        return
    resets, seconds = (sum(one.pbsreset[key] for one in reports) for key in ("resets", "seconds"))
    terminalreporter.section("pbsreset")
    terminalreporter.line(f"{resets} reset{'s' * (resets != 1)} in {seconds:.2f} s")
    for warning in sorted({text for report in reports for text in report.pbsreset["warnings"]}):
        terminalreporter.line(f"warning: {warning}", yellow=True)
    for report in sorted(reports, key=lambda report: str(report.nodeid)):
        if leaks := report.pbsreset["leaks"]:
            terminalreporter.line(f"{report.nodeid} left:")
            for leak in leaks[:_MOST_LINES_PER_TEST]:
                terminalreporter.line(f"  {leak}")
            if rest := leaks[_MOST_LINES_PER_TEST:]:
                terminalreporter.line(f"  and {len(rest)} more")


def _asks(item: pytest.Item) -> bool:
    return bool(
        "clean_pbs" in getattr(item, "fixturenames", ())
        or item.get_closest_marker("pbsreset")
        or _for_every_test(item.config)
    )


def _for_every_test(config: pytest.Config) -> bool:
    try:
        return bool(config.getini("pbsreset"))
    except (TypeError, ValueError) as error:
        raise pytest.UsageError(f"the setting pbsreset takes true or false: {error}") from None


def _run(session: pytest.Session) -> "PytestResets":
    config = session.config
    if _RUN not in config.stash:
        from pbsreset.testing.pytest_run import PytestResets

        config.stash[_RUN] = PytestResets(
            session, {name: _setting(config, name) for name in _SETTINGS}
        )
        config.pluginmanager.register(config.stash[_RUN])
    return config.stash[_RUN]


def _setting(config: pytest.Config, name: str) -> str:
    try:
        return str(config.getini(f"pbsreset_{name}")).strip()
    except TypeError as error:
        raise pytest.UsageError(f"{error}; put it in quotes") from None

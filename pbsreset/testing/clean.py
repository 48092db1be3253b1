"""The state that tests return to, as a context manager and as a unittest mixin."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any, ClassVar
from warnings import warn

from pbsreset import api
from pbsreset.core.installation import opened, readable_errors
from pbsreset.core.options import Target, request_for
from pbsreset.errors import UsageError
from pbsreset.plugin.scheduler import Configure
from pbsreset.results import Report
from pbsreset.testing.claim import claimed

if TYPE_CHECKING:
    from unittest import TestCase as _Base

    from typing_extensions import Self, Unpack
else:
    _Base = object

_TEMPORARY = "test-run-"


class CleanPbs:
    """Resets on entry and on exit: to `baseline`, or else to the configuration found on entry."""

    def __init__(
        self, strategy: str = "auto", *, baseline: str | None = None, **target: Unpack[Target]
    ) -> None:
        self._request = request_for(target, baseline=baseline)
        self._strategy = strategy
        self._target = target
        self._baseline = baseline
        self._is_open = self._has_reset = self._is_astray = False
        self._exits = ExitStack()

    def __enter__(self) -> Self:
        with ExitStack() as exits:
            exits.enter_context(self._remembering(warn))
            self.reset()
            exits.callback(self.reset)
            self._exits = exits.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._exits.close()

    def reset(self, strategy: str | None = None) -> Report:
        """Return to the state now. The report says what had to be removed or undone."""
        if not self._is_open:
            raise UsageError("CleanPbs.reset() works only inside its `with` block")
        # Until one reset has succeeded, no test has run that could have changed anything.
        self._is_astray = self._has_reset
        report = api.reset(
            strategy or self._strategy,
            None if self._baseline else True,
            baseline=self._baseline,
            **self._target,
        )
        self._is_astray, self._has_reset = False, True
        return report

    @contextmanager
    def _remembering(self, warn: Callable[[str], None]) -> Iterator[None]:
        """Claim the server, and record its configuration unless a baseline is named."""
        with opened(self._request) as installation:
            site, has_baselines = installation.site, Configure in installation.capabilities
        with ExitStack() as exits:
            with readable_errors():
                is_outermost = exits.enter_context(claimed(site))
            if has_baselines and is_outermost:
                self._warn_of_earlier_runs(warn)
            self._is_astray = self._has_reset = False
            if has_baselines and self._request.baseline is None:
                name = f"{_TEMPORARY}{time.time_ns()}"
                api.save_baseline(name, **self._target)
                exits.callback(self._forget, name, warn)
                self._baseline = name
            self._is_open = True
            try:
                yield
            finally:
                self._is_open = False

    def _forget(self, name: str, warn: Callable[[str], None]) -> None:
        if self._is_astray:
            warn(_advice(name))
        else:
            api.delete_baseline(name, **self._target)

    def _warn_of_earlier_runs(self, warn: Callable[[str], None]) -> None:
        for name in api.list_baselines(**self._target):
            if name.startswith(_TEMPORARY) and name != self._request.baseline:
                warn(_advice(name))


def _advice(name: str) -> str:
    return (
        f"a test run did not end clean; `pbsreset --baseline {name}` returns to the state that it "
        f"began with, and `pbsreset baseline delete {name}` forgets that state"
    )


class CleanPbsMixin(_Base):
    """Put it before TestCase among the bases. Each test starts as the class did."""

    pbsreset_options: ClassVar[Mapping[str, Any]] = {}
    """The arguments for CleanPbs."""
    clean_pbs: ClassVar[CleanPbs]

    @classmethod
    def setUpClass(cls) -> None:
        cls.clean_pbs = CleanPbs(**cls.pbsreset_options).__enter__()
        cls.addClassCleanup(cls.clean_pbs.__exit__)
        super().setUpClass()

    def setUp(self) -> None:
        self.clean_pbs.reset()
        super().setUp()

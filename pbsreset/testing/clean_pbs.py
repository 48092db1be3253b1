"""A test session as a context manager, and as a unittest mixin."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from pbsreset.baselines.store import name_or_file
from pbsreset.core.options import Target
from pbsreset.errors import PbsResetError, UsageError, Wording, as_argument, worded
from pbsreset.results import Report
from pbsreset.testing.config import SessionConfig
from pbsreset.testing.session import Session

if TYPE_CHECKING:
    from unittest import TestCase as _Base

    from typing_extensions import Self, Unpack
else:
    _Base = object


def _warn(text: str) -> None:
    warnings.warn(worded(text, as_argument), stacklevel=2)


class CleanPbs:
    """Resets on entry and on exit: to `baseline`, or else to the configuration found on entry.

    Entry is refused if it would remove jobs that are not the tests', unless `server` is named.
    With `scope="own"`, only the jobs that the block submits go. With `sudo`, resets run as root.
    """

    _session: Session | None = None
    _wording: Wording = staticmethod(as_argument)

    def __init__(
        self,
        strategy: str = "auto",
        *,
        baseline: str | os.PathLike[str] | None = None,
        scope: Literal["all", "own"] = "all",
        sudo: bool = False,
        **target: Unpack[Target],
    ) -> None:
        with self._worded_errors():
            start = None if baseline is None else name_or_file(baseline)
            self._config = SessionConfig(target, strategy, start, scope, sudo)

    def __enter__(self) -> Self:
        session = Session(self._config, _warn)
        with self._worded_errors(), ExitStack() as exits:
            exits.callback(session.close)
            exits.callback(session.end)
            session.begin()
            session.reset()
            session.hand_over()
            self._session, self._exits = session, exits.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._session = None
        with self._worded_errors():
            self._exits.close()

    def reset(self, strategy: str | None = None) -> Report:
        """Return to the state now. The report says what had to be removed or undone."""
        if self._session is None:
            raise UsageError("CleanPbs.reset() works only inside its `with` block")
        with self._worded_errors():
            report = self._session.reset(strategy).report
        self._session.hand_over()
        return report

    def end(self, job: str | int, how: str, *, grace: float = 1.0) -> None:
        """Make a running job of a private Slurm end so. See `pbsreset.end_job`."""
        if self._session is None:
            raise UsageError("end() works only while resets are on, as inside the `with` block")
        with self._worded_errors():
            self._session.end_job(job, how, grace)

    @contextmanager
    def _worded_errors(self) -> Iterator[None]:
        try:
            yield
        except PbsResetError as error:
            error.args = (worded(error.message, self._wording),)
            raise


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

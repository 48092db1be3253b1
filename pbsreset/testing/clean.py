"""The state that tests return to, as a context manager and as a unittest mixin."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, ClassVar, Literal
from warnings import warn

from pbsreset.core.options import Target
from pbsreset.results import Report
from pbsreset.testing.known_state import KnownState

if TYPE_CHECKING:
    from unittest import TestCase as _Base

    from typing_extensions import Self, Unpack
else:
    _Base = object


class CleanPbs:
    """Resets on entry and on exit: to `baseline`, or else to the configuration found on entry.

    With `scope="own"`, only the caller's jobs that are newer than the entry go. With `sudo`, the
    resets run as root.
    """

    def __init__(
        self,
        strategy: str = "auto",
        *,
        baseline: str | os.PathLike[str] | None = None,
        scope: Literal["all", "own"] = "all",
        sudo: bool = False,
        **target: Unpack[Target],
    ) -> None:
        self._state = KnownState(strategy, baseline, scope, sudo, target)
        self._exits = ExitStack()

    def __enter__(self) -> Self:
        with ExitStack() as exits:
            exits.enter_context(self._state.opened(warn))
            self.reset()
            exits.callback(self.reset)
            self._exits = exits.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._exits.close()

    def reset(self, strategy: str | None = None) -> Report:
        """Return to the state now. The report says what had to be removed or undone."""
        return self._state.reset(strategy)[0]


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

"""Optional methods with which a scheduler helps the core to do no harm."""

from collections.abc import Sequence
from typing import Protocol, runtime_checkable


@runtime_checkable
class TellAge(Protocol):
    """Both return names such as "job 12". `moment` is in seconds since 1970."""

    def older_than(self, moment: float) -> Sequence[str]:
        """The jobs, history and reservations in scope that were made before then.

        Called just after a `look` that found some, so it may answer from what that saw.
        """

    def stored_before(self, moment: float) -> Sequence[str]:
        """The same as far as the files tell, when the server does not answer."""


@runtime_checkable
class DormantHosts(Protocol):
    def dormant_hosts(self) -> Sequence[str]:
        """Execution hosts that are switched off, or yet to be made. Called after `other_hosts`.

        They are a sign of production, and are not visited.
        """


@runtime_checkable
class Disarm(Protocol):
    def disarm(self) -> None:
        """Call off what waits for the jobs to end, such as a reboot. `pause` must do so too."""

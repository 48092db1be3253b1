"""Leaves an installation as usable as it can be, after a route has failed or was interrupted."""

from pbsreset.core import resuming
from pbsreset.core.installation import OpenInstallation
from pbsreset.errors import PbsResetError
from pbsreset.plugin.scheduler import Rebuild
from pbsreset.transport import signals
from pbsreset.transport.deadline import TIDYING_SECONDS

# Daemons that a cold route has stopped get this long to start, even if time is up.
_STARTING_SECONDS = 45.0


def retreat(installation: OpenInstallation, daemons_stopped: bool) -> None:
    context, scheduler = installation.context, installation.scheduler
    with signals.postponed():
        try:
            daemons_stopped |= _settle_on_a_home(installation)
        except (PbsResetError, OSError) as error:
            context.warn(f"could not go back to the old home ({error})")
        if installation.journal.unfinished:
            context.warn(
                "the home is half replaced, and its daemons are down; run pbsreset again to finish"
            )
            return
        try:
            if daemons_stopped and isinstance(scheduler, Rebuild):
                with context.deadline.replaced(_STARTING_SECONDS):
                    scheduler.start()
        except (PbsResetError, OSError) as error:
            context.warn(f"the daemons are down, and could not be started again ({error})")
        try:
            with context.deadline.replaced(TIDYING_SECONDS):
                resuming.resume(installation)
        except (PbsResetError, OSError) as error:
            context.warn(f"could not put everything back ({error}); the next run will try")


def _settle_on_a_home(installation: OpenInstallation) -> bool:
    """Keep a new home whose daemons run, or else go back. Says whether it went back."""
    replacement = installation.replacement
    with installation.context.deadline.replaced(TIDYING_SECONDS):
        is_sound = replacement.is_on_trial and not installation.has_dead_daemons()
        if is_sound or not replacement.can_go_back:
            replacement.drop_old_home()
            return False
    replacement.go_back()
    return True

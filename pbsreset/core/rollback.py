"""Puts back what a reset changed for its own use: settings, stopped daemons and the old home."""

from __future__ import annotations

from pbsreset.core.installation import OpenInstallation
from pbsreset.errors import PbsResetError, ResetFailed, TimedOut
from pbsreset.plugin.model import Settings
from pbsreset.plugin.scheduler import Rebuild
from pbsreset.transport import signals
from pbsreset.transport.deadline import TIDYING_SECONDS

# Stopped daemons get this long to start, even if the reset's time is up.
_STARTING_SECONDS = 45.0
# A plugin raises KeyError if the journal hands it a section that it does not understand.
_REJECTIONS = (ResetFailed, OSError, KeyError)


def roll_back(installation: OpenInstallation, daemons_stopped: bool) -> None:
    """Leave the installation as usable as it can be, after a failure or an interrupt."""
    context = installation.context
    with signals.postponed():
        try:
            daemons_stopped |= _keep_or_undo_new_home(installation)
        except (PbsResetError, OSError) as error:
            context.warn(f"could not go back to the old home ({error})")
        if installation.journal.unfinished:
            context.warn(
                "the home is half replaced, and its daemons are down; run pbsreset again to finish"
            )
            return
        has_started = _finish_restart(installation, daemons_stopped)
        settings = installation.journal.settings
        try:
            with context.deadline.replaced(TIDYING_SECONDS):
                resume(installation)
            if not has_started:
                # The next run finishes the restart, which may bring the paused state back.
                installation.journal.remember(settings)
        except (PbsResetError, OSError) as error:
            context.warn(f"could not put everything back ({error}); the next run will try")


def _finish_restart(installation: OpenInstallation, daemons_stopped: bool) -> bool:
    """Start the daemons that the route stopped, and say whether all went well.

    Facts in the journal mean that a plugin may be halfway through a restart of its own. It has to
    finish before scheduling resumes: what it saved to put back was saved while paused.
    """
    context, scheduler = installation.context, installation.scheduler
    try:
        with context.deadline.replaced(_STARTING_SECONDS):
            if daemons_stopped and isinstance(scheduler, Rebuild):
                scheduler.start()
            elif installation.journal.facts:
                installation.health.repair()
    except (PbsResetError, OSError) as error:
        context.warn(f"the daemons are down, and could not be started again ({error})")
        return False
    return True


def _keep_or_undo_new_home(installation: OpenInstallation) -> bool:
    """Keep a new home if its daemons run, or else return to the old one. True if it returned."""
    replacement = installation.replacement
    with installation.context.deadline.replaced(TIDYING_SECONDS):
        is_sound = replacement.is_on_trial and not installation.has_dead_daemons()
        if is_sound or not replacement.can_go_back:
            replacement.drop_old_home()
            return False
    replacement.go_back()
    return True


def resume(installation: OpenInstallation) -> None:
    """Put the journal's settings back.

    A setting that the scheduler rejects does not stop the others. It fails this run, and is
    dropped with a warning if the next run cannot put it back either.
    """
    journal = installation.journal
    try:
        if journal.settings:
            installation.scheduler.resume(journal.settings)
        journal.settings_put_back()
    except TimedOut:
        raise
    except _REJECTIONS:
        _resume_one_by_one(installation)


def _resume_one_by_one(installation: OpenInstallation) -> None:
    journal = installation.journal
    causes: dict[tuple[str, str], Exception] = {}
    waiting = [(section, key) for section, values in journal.settings.items() for key in values]
    # Retry while the list shrinks: one setting may depend on another, such as a daemon's start.
    while waiting:
        causes = {name: cause for name in waiting if (cause := _rejection(installation, *name))}
        waiting = list(causes) if len(causes) < len(waiting) else []
    journal.keep_only_settings(causes)
    if causes:
        # This raises if the server is not answering, in which case it has rejected nothing.
        installation.scheduler.look()
    to_retry = {}
    for (section, key), cause in causes.items():
        value = journal.settings[section][key]
        line = f"{section}: {key} was {'unset' if value is None else repr(value)} ({cause})"
        if journal.was_rejected_by_earlier_run(section, key):
            installation.context.warn(f"gave up putting back {line}")
        else:
            to_retry[section, key] = line
    journal.settings_rejected(to_retry)
    if to_retry:
        heading = "could not put back, and the next run tries once more:"
        raise ResetFailed("\n  ".join([heading, *to_retry.values()]))


def _rejection(installation: OpenInstallation, section: str, key: str) -> Exception | None:
    """Put one setting back, and return the error if the scheduler rejects it."""
    setting: Settings = {section: {key: installation.journal.settings[section][key]}}
    try:
        installation.scheduler.resume(setting)
    except TimedOut:
        raise
    except _REJECTIONS as error:
        return error
    return None

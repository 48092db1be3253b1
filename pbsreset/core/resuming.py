"""Puts back the settings that a reset changed. One that will not go back stops no other."""

from __future__ import annotations

from pbsreset.core.installation import OpenInstallation
from pbsreset.errors import ResetFailed, TimedOut
from pbsreset.plugin.model import Settings

# A KeyError comes from a plugin that is handed a section of which it can make no sense.
_FAILURES = (ResetFailed, OSError, KeyError)


def resume(installation: OpenInstallation) -> None:
    """A setting that is rejected fails this run. If the next run fails too, it is given up."""
    journal = installation.journal
    try:
        if journal.settings:
            installation.scheduler.resume(journal.settings)
        journal.settings, journal.rejected = {}, []
    except TimedOut:
        raise
    except _FAILURES:
        _resume_singly(installation)
    finally:
        journal.save()


def _resume_singly(installation: OpenInstallation) -> None:
    journal = installation.journal
    causes: dict[tuple[str, str], Exception] = {}
    waiting = [(section, key) for section, values in journal.settings.items() for key in values]
    # Go round again while that helps: one setting may need another, such as a daemon's start.
    while waiting:
        causes = {name: cause for name in waiting if (cause := _failure(installation, *name))}
        waiting = list(causes) if len(causes) < len(waiting) else []
    values = {(section, key): journal.settings[section][key] for section, key in causes}
    journal.settings = _nested(values)
    if causes:
        # Raise if the server does not answer: that is no verdict on any setting.
        installation.scheduler.look()
    lines = []
    for (section, key), cause in causes.items():
        value = values[section, key]
        line = f"{section}: {key} was {'unset' if value is None else repr(value)} ({cause})"
        if f"{section}: {key}" in installation.rejected_before:
            installation.context.warn(f"gave up putting back {line}")
            del values[section, key]
        else:
            lines.append(line)
    journal.settings = _nested(values)
    journal.rejected = [f"{section}: {key}" for section, key in values]
    if lines:
        raise ResetFailed(
            "\n  ".join(["could not put back, and the next run tries once more:", *lines])
        )


def _failure(installation: OpenInstallation, section: str, key: str) -> Exception | None:
    try:
        installation.scheduler.resume({section: {key: installation.journal.settings[section][key]}})
    except TimedOut:
        raise
    except _FAILURES as error:
        return error
    return None


def _nested(values: dict[tuple[str, str], str | None]) -> Settings:
    settings: Settings = {}
    for (section, key), value in values.items():
        settings.setdefault(section, {})[key] = value
    return settings

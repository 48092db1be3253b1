"""Which of the installed schedulers a private one is made from."""

from __future__ import annotations

import os

from pbsreset.core import registry
from pbsreset.errors import Message, Option, Refused, UsageError
from pbsreset.plugin import Private, PrivateSetup, SchedulerContext
from pbsreset.toolkit import machine


def setup_of(name: str, context: SchedulerContext) -> PrivateSetup:
    plugin = registry.scheduler(name, context.warn)[1]
    if not isinstance(plugin, Private):
        raise Refused(f"{name} does not support private schedulers")
    return plugin.private(context)


def _startable(name: str, context: SchedulerContext) -> PrivateSetup:
    setup = setup_of(name, context)
    # Raise Refused if this uid has no user name.
    machine.own_name()
    if setup.needs_root and os.geteuid():
        raise Refused(Message(f"a private {name} needs root to start; ", Option("sudo", True)))
    return setup


def installed(context: SchedulerContext) -> tuple[list[str], list[str]]:
    """The schedulers whose programs are here, and why each of the others is not among them."""
    found, reasons = [], []
    for name in sorted(registry.schedulers(context.warn)):
        try:
            setup_of(name, context)
            found.append(name)
        except Refused as error:
            reasons.append(str(error))
    return found, reasons


def choose(name: str | None, context: SchedulerContext) -> tuple[str, PrivateSetup]:
    """Pick the scheduler to start, and never guess.

    After a wrong guess, the tests' clients would reach the real scheduler.
    """
    name = name or os.environ.get(registry.SCHEDULER_VARIABLE)
    if not name:
        found, reasons = installed(context)
        if not found:
            raise Refused(f"found no scheduler's programs here: {'; '.join(reasons)}")
        plugins = registry.schedulers(context.warn)
        set_up = [one for one in found if plugins[one].detect()] if found[1:] else found
        if len(set_up) != 1:
            raise UsageError(
                Message(f"found {' and '.join(found)}; choose one with ", Option("scheduler"))
            )
        name = set_up[0]
    return name, _startable(name, context)

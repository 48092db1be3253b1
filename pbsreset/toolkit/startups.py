"""Keeps in the journal how the daemons ran, from before they are stopped."""

import json
from collections.abc import Mapping
from typing import Any

from pbsreset.plugin import SchedulerContext
from pbsreset.toolkit.onhost.startup import Startup
from pbsreset.transport.shapes import conform

# The number is the version of the format.
_FACT = "startups 1"


class Startups:
    def __init__(self, context: SchedulerContext) -> None:
        self._context = context

    def on(self, host: str) -> dict[str, Startup]:
        return self._all().get(host, {})

    def keep(self, seen: Mapping[str, Mapping[str, Startup]]) -> None:
        """What was noted earlier of a daemon that is dead stays."""
        kept = self._all()
        for host, startups in seen.items():
            kept.setdefault(host, {}).update(startups)
        if any(seen.values()):
            self._context.keep_fact(_FACT, json.loads(json.dumps(kept)))

    def _all(self) -> dict[str, dict[str, Startup]]:
        kept: Any = self._context.fact(_FACT) or {}
        try:
            return dict(conform(kept, dict[str, dict[str, Startup]]))
        except TypeError:
            self._context.warn("the journal's record of how the daemons ran is damaged")
            return {}

"""pbsreset inside test frameworks. docs/test-frameworks.md and docs/private.md describe it."""

from importlib import import_module
from typing import TYPE_CHECKING

_MODULES = {
    "CleanPbs": "pbsreset.testing.clean_pbs",
    "CleanPbsMixin": "pbsreset.testing.clean_pbs",
    "IsolatedHost": "pbsreset.private.isolation.host",
    "PrivateScheduler": "pbsreset.private.owner",
}

if TYPE_CHECKING:
    from pbsreset.private.isolation.host import IsolatedHost
    from pbsreset.private.owner import PrivateScheduler
    from pbsreset.testing.clean_pbs import CleanPbs, CleanPbsMixin
else:

    def __getattr__(name: str) -> object:
        # Every pytest run imports this package for its plugin, and should not pay for the rest.
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_MODULES[name]), name)


__all__ = ["CleanPbs", "CleanPbsMixin", "IsolatedHost", "PrivateScheduler"]

"""pbsreset inside test frameworks. docs/test-frameworks.md describes it."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pbsreset.testing.clean import CleanPbs, CleanPbsMixin
else:

    def __getattr__(name: str) -> object:
        # Every pytest run imports this package for its plugin, and should not pay for the rest.
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from pbsreset.testing import clean

        return getattr(clean, name)


__all__ = ["CleanPbs", "CleanPbsMixin"]

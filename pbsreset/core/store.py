"""Moved to pbsreset.storage."""

from pbsreset.storage import *  # noqa: F403

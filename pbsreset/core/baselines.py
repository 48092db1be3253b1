"""Moved to pbsreset.baselines.store."""

from pbsreset.baselines.store import *  # noqa: F403

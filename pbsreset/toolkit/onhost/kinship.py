"""Tells the jobs of a private scheduler from those of the machine's, and of other private ones."""

import os
import re

VARIABLE = "PBSRESET_PRIVATE"
"""Holds the folder of the private scheduler that is in use."""
PREFIX = "pbsreset-private-"
"""Eight hexadecimal digits follow it in the name of such a folder."""
_NAME = re.compile(PREFIX.encode() + b"[0-9a-f]{8}")


def is_of_our_scheduler(environment: bytes) -> bool:
    """A private scheduler's jobs have its folder in some variable, such as TMPDIR."""
    ours = _NAME.search(os.fsencode(os.environ.get(VARIABLE, "")))
    return ours.group() in environment if ours else not _NAME.search(environment)


def is_of_another(environment: bytes) -> bool:
    """Whether it names a private scheduler, and not ours. An empty one could be anybody's."""
    return bool(_NAME.search(environment)) and not is_of_our_scheduler(environment)

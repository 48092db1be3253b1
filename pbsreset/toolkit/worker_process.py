"""What worker.py calls in the worker's process. It loads for every reset, so it imports little."""

import os
import sys

from pbsreset.transport import far_end

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any

_PR_SET_PDEATHSIG, _SIGKILL = 1, 9

_client: "Any" = None
_why_unusable: "str | None" = None
_is_connected = False


def load(folder: str, name: str, arguments: "Sequence[str]", ids: "tuple[int, int] | None") -> None:
    """Make the client 'MODULE:CLASS', whose top package is in `folder`, and take the user's ids."""
    global _client, _why_unusable
    module, _, class_name = name.partition(":")
    # Put an empty package in place of the top one, whose __init__ may import much.
    top = module.partition(".")[0]
    sys.modules.setdefault(top, type(sys)(top)).__path__ = [folder]
    try:
        import ctypes  # Imported here, since the near end imports this module too.

        client = getattr(__import__(module, fromlist=[class_name]), class_name)(*arguments)
    except (OSError, AttributeError, ImportError) as error:
        _why_unusable = str(error)
        return
    if ids:
        os.setgroups([])
        os.setgid(ids[1])
        os.setuid(ids[0])
    # Die with the parent: a killed reset must not go on deleting while the next one runs.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, _SIGKILL)
    # The parent may have died before that took effect, and left a request behind.
    if far_end.owner.has_gone():
        sys.exit()
    _client = client


def request(method: str, arguments: "Sequence[object]") -> "tuple[str, int | None, object]":
    """How the call went, the error number, and the result or the error's text."""
    global _is_connected
    if _why_unusable:
        return "unusable", None, _why_unusable
    if _client is None:
        return "lost", None, "the worker could not load the client library as that user"
    try:
        # Connect only now: another reset, which held the lock, may have restarted the server.
        if not _is_connected:
            _client.connect()
            _is_connected = True
        return "done", None, getattr(_client, method)(*arguments)
    except OSError as error:
        is_lost = not _is_connected or isinstance(error, ConnectionError)
        kind = "lost" if is_lost else "busy" if isinstance(error, BlockingIOError) else "rejected"
        return kind, error.errno, error.strerror or str(error)

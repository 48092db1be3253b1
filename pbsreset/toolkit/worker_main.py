"""The far end of worker.py: worker_main.py FOLDER MODULE:CLASS UID:GID [ARGUMENT ...]

Requests and replies are marshalled tuples on stdin and stdout, each reply after its length.
It starts on every reset, so it imports almost nothing.
"""

import marshal
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

LENGTH_BYTES = 8
_SET_PARENT_DEATH_SIGNAL, _SIGKILL = 1, 9


def _make_client(folder: str, name: str, arguments: "tuple[str, ...]") -> "Any":
    module, _, class_name = name.partition(":")
    # Put an empty package in place of the top one, whose __init__ may import much.
    top = module.partition(".")[0]
    sys.modules.setdefault(top, type(sys)(top)).__path__ = [folder]
    return getattr(__import__(module, fromlist=[class_name]), class_name)(*arguments)


def serve(folder: str, name: str, identity: str, *arguments: str) -> None:
    import ctypes  # Imported here, since the near end imports this module too.

    # Keep stdout for the replies, and send whatever the library prints to stderr.
    replies = open(os.dup(1), "wb")  # noqa: SIM115 (open until the process ends)
    os.dup2(2, 1)

    def reply(*message: "str | int | None") -> None:
        packed = marshal.dumps(message)
        replies.write(len(packed).to_bytes(LENGTH_BYTES, "big") + packed)
        replies.flush()

    parent = os.getppid()
    try:
        client = _make_client(folder, name, arguments)
    except (OSError, AttributeError) as error:
        return reply("unusable", None, str(error))
    if identity:
        uid, gid = map(int, identity.split(":"))
        os.setgroups([])
        os.setgid(gid)
        os.setuid(uid)
    # Die with the parent: a killed reset must not go on deleting while the next one runs.
    ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, _SIGKILL)
    is_connected = False
    while os.getppid() == parent:
        method, given = marshal.load(sys.stdin.buffer)
        try:
            # Connect only now: another reset, which held the lock, may have restarted the server.
            if not is_connected:
                client.connect()
                is_connected = True
            reply("done", None, getattr(client, method)(*given))
        except OSError as error:
            lost = not is_connected or isinstance(error, ConnectionError)
            kind = "lost" if lost else "busy" if isinstance(error, BlockingIOError) else "rejected"
            reply(kind, error.errno, error.strerror or str(error))
    return None


if __name__ == "__main__":
    serve(*sys.argv[1:])

"""The program that holds one connection to the server: worker.py PBS_EXEC [UID GID].

It is a process of its own because libpbs blocks without a timeout, reads pbs.conf only once,
and acts as the user who owns the process. It starts on every reset, so it imports almost nothing.
Requests and replies are marshalled tuples on stdin and stdout, each reply after its length.
"""

import marshal
import os
import sys

_SET_PARENT_DEATH_SIGNAL, _SIGKILL = 1, 9
# Errors that mean the connection is lost: the system's own, then protocol, no server, going down.
_FIRST_PBS_ERROR, _LOST = 15000, (15031, 15034, 15060)
UNUSABLE_LIBRARY = -1
_JOB_ATTRIBUTES = ["Job_Owner", "euser", "job_state", "substate", "array_state_count"]


def is_lost(code: int | None) -> bool:
    return not code or code < _FIRST_PBS_ERROR or code in _LOST


class Worker:
    def __init__(self, pbs_exec: str) -> None:
        # The stand-in has a Library written in Python where PBS has its shared object.
        imitation = f"{pbs_exec}/lib/libpbs.py"
        sys.path.append(os.path.dirname(imitation if os.path.exists(imitation) else __file__))
        try:
            self.library = __import__("libpbs").Library(f"{pbs_exec}/lib/libpbs.so.0")
        except (OSError, AttributeError) as error:
            raise ImportError(str(error)) from None

    def status(self, *arguments: object) -> object:
        return dict(self.library.status(*arguments))

    def manage(self, *arguments: object) -> None:
        self.library.manage(*arguments)

    def signal(self, *arguments: object) -> None:
        self.library.signal(*arguments)

    def delete_list(self, *arguments: object) -> object:
        return self.library.delete_list(*arguments)

    def delete_each(self, kind: str, names: list[str], extend: str) -> dict[str, int | None]:
        """The error number for each name that was refused."""
        refused = {}
        for name in names:
            try:
                self.library.delete(kind, name, extend)
            except OSError as error:
                if is_lost(error.errno):
                    raise
                refused[name] = error.errno
        return refused

    def jobs(self, queue: str, extend: str) -> dict[tuple[str, ...], list[str]]:
        """Job ids, grouped by their attributes so that 100,000 of them take little memory."""
        groups: dict[tuple[str, ...], list[str]] = {}
        for name, attributes in self.library.status("job", queue, _JOB_ATTRIBUTES, extend):
            key = tuple(attributes.get(attribute, "") for attribute in _JOB_ATTRIBUTES)
            groups.setdefault(key, []).append(name)
        return groups


def serve(pbs_exec: str, *identity: str) -> None:
    import ctypes  # Here, since the parent imports this module too.

    replies = open(os.dup(1), "wb")  # noqa: SIM115 (open until the process ends)
    os.dup2(2, 1)
    parent, worker = os.getppid(), None
    reply: tuple[int | None, object]
    while True:
        try:
            if worker is None:
                starting = Worker(pbs_exec)
                if identity:
                    os.setgroups([])
                    os.setgid(int(identity[1]))
                    os.setuid(int(identity[0]))
                # A killed reset must not go on deleting while the next one runs.
                ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, _SIGKILL)
                if os.getppid() != parent:
                    return
                starting.library.connect()
                worker = starting
            method, arguments = marshal.load(sys.stdin.buffer)
            reply = (None, getattr(worker, method)(*arguments))
        except EOFError:
            return
        except ImportError as error:
            reply = (UNUSABLE_LIBRARY, str(error))
        except OSError as error:
            reply = ((error.errno or 0) if worker else 0, error.strerror or str(error))
        message = marshal.dumps(reply)  # type: ignore[arg-type]
        replies.write(len(message).to_bytes(8) + message)
        replies.flush()
        if worker is None:
            return


if __name__ == "__main__":
    serve(*sys.argv[1:])

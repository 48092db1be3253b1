"""The far end of a channel: calls the functions that its owner names, until the owner has gone.

Other hosts get this file as text, so it keeps to Python 3.6. A worker starts it for every reset,
so it imports next to nothing.
"""

import binascii
import marshal
import os
import select
import sys

# mypy takes this name as true wherever it is set. Importing typing would double the start-up time.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

# The kinds of message to the owner. The kind of a request is the name of its encoding.
READY, RESULT, FAILURE, IMPORT = "ready", "result", "failure", "import"
# The owner's answers to IMPORT.
SOURCE, BYTECODE, PACKAGE, MISSING = "source", "bytecode", "package", "missing"

_START, _END = b"pbsreset-message", b"end"


def pack(number: int, kind: str, content: bytes = b"") -> bytes:
    """A message is a line of its own, so it survives what login scripts print around it."""
    text = binascii.b2a_base64(content, newline=False)
    return b"\n%s %d %s :%s %s\n" % (_START, number, kind.encode(), text, _END)


def unpack(line: bytes) -> "tuple[int, str, bytes] | None":
    """The number, kind and content. None for any other line, or a message that was cut short."""
    try:
        start, number, kind, text, end = line.split()
        if (start, end) == (_START, _END):
            return int(number), kind.decode(), binascii.a2b_base64(text[1:])
    except ValueError:
        pass
    return None


class Owner:
    """The process at the near end, as the called functions see it."""

    def __init__(self) -> None:
        self.when_gone: list[Callable[[], object]] = []
        """Called, last first, once the owner has closed the channel or died."""
        self._incoming = os.fdopen(os.dup(0), "rb")
        self._outgoing = os.dup(1)
        self._number = 0
        self._encoding: Any = None
        # Detach the standard streams, so that no library or child process can disturb the messages.
        nowhere = os.open(os.devnull, os.O_RDWR)
        for stream in (0, 1, 2):
            os.dup2(nowhere, stream)
        os.close(nowhere)

    def fileno(self) -> int:
        """For `select`. During a call it becomes readable when the owner hangs up."""
        return self._incoming.fileno()

    def has_gone(self) -> bool:
        """Whether it has died or closed the channel, even if requests are still unread."""
        poll = select.poll()
        poll.register(self.fileno(), select.POLLHUP)
        return bool(poll.poll(0))

    def reply(self, result: object) -> None:
        """Give a result for the present call. One that runs on for long may give several."""
        self.send(RESULT, self._encoded(result))

    def send(self, kind: str, content: bytes = b"") -> None:
        unsent = memoryview(pack(self._number, kind, content))
        try:
            while unsent:
                unsent = unsent[os.write(self._outgoing, unsent) :]
        except ConnectionError:
            pass  # The owner has gone, which the next read will show.

    def receive(self) -> "tuple[int, str, bytes] | None":
        """None once the owner has gone."""
        try:
            return next(filter(None, map(unpack, self._incoming)), None)
        except ConnectionError:
            return None

    def answer(self, number: int, encoding: str, request: bytes) -> None:
        self._number, self._encoding = number, __import__(encoding)
        try:
            carried: list[object] = []
            for module, function, arguments in self._encoding.loads(request):
                carried = [call(module, function, [*carried, *arguments])]
            self.reply(carried[0])
        except Exception as error:
            # An OSError is worded for the user. Anything else is a bug, so its class is named.
            prefix = "" if isinstance(error, OSError) else f"{type(error).__name__}: "
            self.send(FAILURE, f"{prefix}{error}".encode(errors="backslashreplace"))

    def _encoded(self, value: object) -> bytes:
        encoded = self._encoding.dumps(value)
        return encoded.encode() if isinstance(encoded, str) else bytes(encoded)


owner: Owner
"""Set in a process that is a far end."""


class _ModulesOfTheOwner:
    """An import hook that fetches from the owner what this host lacks, and writes no file."""

    def find_spec(self, name: str, *_: object) -> "ModuleSpec | None":
        from importlib.machinery import ModuleSpec

        owner.send(IMPORT, f"{name} {sys.hexversion}".encode())
        _number, kind, content = owner.receive() or (0, MISSING, b"")
        if kind == MISSING:
            return None
        code = marshal.loads(content) if kind == BYTECODE else compile(content, name, "exec")
        loader: Any = self
        return ModuleSpec(name, loader, loader_state=code, is_package=kind == PACKAGE)

    def create_module(self, spec: "ModuleSpec") -> None:
        return None

    def exec_module(self, module: "ModuleType") -> None:
        assert module.__spec__
        exec(module.__spec__.loader_state, vars(module))


def call(module: str, function: str, arguments: "Sequence[object]") -> object:
    __import__(module)
    return getattr(sys.modules[module], function)(*arguments)


def call_when_gone(module: str, function: str, arguments: "Sequence[object]") -> None:
    """Put a call off until the owner has gone. Its module is not imported before then."""
    owner.when_gone.append(lambda: call(module, function, arguments))


def serve(imports_from_owner: bool = False) -> None:
    global owner
    owner = Owner()
    if imports_from_owner:
        hook: Any = _ModulesOfTheOwner()
        sys.meta_path.append(hook)
    owner.send(READY)
    try:
        for request in iter(owner.receive, None):
            owner.answer(*request)
    finally:
        while owner.when_gone:
            owner.when_gone.pop()()

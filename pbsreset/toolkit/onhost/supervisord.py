"""Finds a supervisord and its programs, and stops and starts them through its XML-RPC interface.

That takes milliseconds, where each run of supervisorctl takes a quarter of a second. The libraries
are imported late, since few hosts have a supervisord.
"""

import glob
import os
import re
import shlex
import socket
import struct
from typing import TYPE_CHECKING, Any, Dict, Iterator, List, NamedTuple, Optional

from pbsreset.toolkit.onhost import paths, processes
from pbsreset.toolkit.onhost.processes import Process

if TYPE_CHECKING:
    import configparser

NAME = "supervisord"
UP = ("STARTING", "RUNNING")

_ANSWER_SECONDS = 20
# The faults ALREADY_STARTED and NOT_RUNNING, which say that there was nothing to do.
_NEEDLESS = (60, 70)
# Where supervisord looks when it is given no file, in its order.
_USUAL_FILES = [
    "{programs}/../etc/supervisord.conf",
    "{programs}/../supervisord.conf",
    "{folder}/supervisord.conf",
    "{folder}/etc/supervisord.conf",
    "/etc/supervisord.conf",
    "/etc/supervisor/supervisord.conf",
]
_FILE_OPTION = re.compile(r"\0(?:-[ns]*c\0?|--conf\w*[\0=])([^\0]+)")
# struct ucred: pid, uid, gid.
_PEER = struct.Struct("iII")


class Status(NamedTuple):
    state: str
    pid: int


class Program(NamedTuple):
    name: str
    command: List[str]
    environment: Dict[str, str]
    user: str


def words_of(process: Process) -> List[str]:
    """Its command line, from its own name on. Empty if it is no supervisord."""
    may_be = process.name.startswith((NAME, "python"))
    words = processes.arguments(process.pid) if may_be else []
    # The name comes after the interpreter and at most one option of that.
    named = [at for at, word in enumerate(words[:3]) if os.path.basename(word) == NAME]
    return words[named[0] :] if named else []


def file_of(supervisord: Process) -> str:
    words = words_of(supervisord) or [NAME]
    began_in = processes.variable(processes.raw_environment(supervisord.pid), "PWD")
    folder = began_in or processes.link(supervisord.pid, "cwd") or "/"
    programs = os.path.join(folder, os.path.dirname(words[0]))
    given = [os.path.join(folder, name) for name in _FILE_OPTION.findall("\0".join(words))]
    usual = [name.format(programs=programs, folder=folder) for name in _USUAL_FILES]
    return next(filter(os.path.exists, given + usual), usual[-1])


class Supervisord:
    """The one that `user` runs with this file. Any failure is an OSError."""

    def __init__(self, file: str, user: Optional[str]) -> None:
        self._file, self._user = file, user
        self._settings = self._read()

    def _read(self) -> "configparser.RawConfigParser":
        import configparser

        parser = configparser.RawConfigParser(strict=False, inline_comment_prefixes=(";", "#"))

        def add(path: str) -> None:
            with paths.reading(os.path.realpath(path)) as file:
                parser.read_string(file.read().decode("utf-8-sig", "replace"), path)

        try:
            add(self._file)
            for pattern in self._expanded(parser.get("include", "files", fallback="")).split():
                for path in sorted(glob.glob(os.path.join(os.path.dirname(self._file), pattern))):
                    add(path)
        except configparser.Error as error:
            raise OSError(str(error)) from None
        return parser

    def _expanded(self, text: str) -> str:
        known = {f"ENV_{name}": value for name, value in os.environ.items()}
        known.update(here=os.path.dirname(self._file), host_node_name=os.uname().nodename)
        return re.sub(r"%\((\w+)\)s|%%", lambda one: known.get(one[1], "%"), text)

    def _setting(self, section: str, key: str) -> str:
        return self._expanded(self._settings.get(section, key, fallback=""))

    def programs(self) -> Iterator[Program]:
        for section in self._settings.sections():
            kind, _, name = section.partition(":")
            if kind != "program":
                continue
            lists = (self._setting(one, "environment") for one in (NAME, section))
            pairs = re.findall(r"""(\w+)\s*=\s*("[^"]*"|'[^']*'|[^,\s]*)""", ",".join(lists))
            added = {key: value.strip("\"'") for key, value in pairs}
            try:
                command = shlex.split(self._setting(section, "command"))
            except ValueError:
                continue
            if command:
                yield Program(name, command, added, self._setting(section, "user"))

    def statuses(self) -> Dict[str, Status]:
        """By the name that supervisorctl shows."""
        found = {}
        for one in self._call("getAllProcessInfo"):
            group = "" if one["group"] == one["name"] else f"{one['group']}:"
            found[group + one["name"]] = Status(one["statename"], one["pid"])
        return found

    def state(self, name: str) -> str:
        return str(self._call("getProcessInfo", name)["statename"])

    def order_stop(self, name: str) -> None:
        self._call("stopProcess", name, False)

    def order_start(self, name: str) -> None:
        # End its pause between two attempts, during which it would ignore the order.
        if self.state(name) == "BACKOFF":
            self.order_stop(name)
        self._call("startProcess", name, False)

    def _connect(self) -> socket.socket:
        from urllib.parse import urlsplit

        url = self._setting("supervisorctl", "serverurl")
        if not url and not self._settings.has_section("inet_http_server"):
            raise OSError("its file has no serverurl")
        if not url.startswith("unix://"):
            address = urlsplit(url or "http://localhost:9001")
            return socket.create_connection((address.hostname, address.port or 80), _ANSWER_SECONDS)
        connection = socket.socket(socket.AF_UNIX)
        try:
            connection.settimeout(_ANSWER_SECONDS)
            connection.connect(os.path.join("/", url[len("unix://") :]))
            # Check who listens, so that a user's file cannot send root's orders to anybody else.
            peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _PEER.size)
            if processes.user_name(_PEER.unpack(peer)[1]) != self._user:
                raise OSError(f"{url} is not served by {self._user}")
        except OSError:
            connection.close()
            raise
        return connection

    def _call(self, method: str, *arguments: Any) -> Any:
        import base64
        import http.client
        import xmlrpc.client
        from xml.parsers.expat import ExpatError

        login = ":".join(self._setting("supervisorctl", key) for key in ("username", "password"))
        headers = {
            "Content-Type": "text/xml",
            "Authorization": f"Basic {base64.b64encode(login.encode()).decode()}",
        }
        request = xmlrpc.client.dumps(arguments, f"supervisor.{method}").encode()
        connection = http.client.HTTPConnection("localhost")
        try:
            connection.sock = self._connect()
            connection.request("POST", "/RPC2", request, headers)
            answer = connection.getresponse()
            if answer.status != http.client.OK:
                raise OSError(f"it answered {answer.status} {answer.reason}")
            return xmlrpc.client.loads(answer.read())[0][0]
        except xmlrpc.client.Fault as fault:
            if fault.faultCode in _NEEDLESS:
                return None
            raise OSError(f"{NAME} answered {fault.faultString}") from None
        except (http.client.HTTPException, xmlrpc.client.Error, ExpatError, ValueError) as error:
            raise OSError(f"{NAME} cannot be asked: {error!r}") from None
        finally:
            connection.close()

"""Makes a set of isolated hosts, runs commands on them, and removes them."""

from __future__ import annotations

import json
import os
import select
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from pbsreset.api import export_and_list_secrets
from pbsreset.core.enclosing import aimed_environment, read_record
from pbsreset.core.installation import readable_errors
from pbsreset.errors import Refused, UsageError
from pbsreset.plugin.model import ISOLATION_MARKER
from pbsreset.private import folders
from pbsreset.private.isolation import checks, wiring
from pbsreset.private.owner import Keeper, order
from pbsreset.toolkit.onhost import processes
from pbsreset.transport import commands, signals
from pbsreset.transport.deadline import Deadline

KIND = "isolated host"

# Find the package without the site module, which is slow to load.
_RUN_BOOT = (
    "import runpy, sys; sys.path.append(sys.argv.pop(1)); "
    "runpy.run_module('pbsreset.private.isolation.boot', run_name='__main__')"
)
_NAMESPACES = ["--pid", "--mount", "--net", "--uts", "--ipc"]
_SECONDS = 120
# Only the children of whoever joins a pid namespace are in it. nsenter's own child would lose
# its parent, and so its exit code, at Ctrl-C.
_AS_CHILD = ["/bin/sh", "-c", 'trap : INT QUIT; "$@"; exit', "pbsreset"]

Words = Sequence["str | os.PathLike[str]"]


class IsolatedHost:
    """A throw-away host, and `hosts` more that are wired to it. A guard against accidents only.

    Each has its own processes, network, name and users, and a copy-on-write view of every file
    outside the current folder and those in `share`.
    """

    def __init__(self, *, hosts: int = 0, share: Words = (), name: str = "isolated") -> None:
        checks.check_name(name)
        checks.check_machine(hosts)
        self.names = [name, *(f"{name}{number}" for number in range(1, hosts + 1))]
        self.environment = dict(os.environ)
        """What `run` gives to a command. `start_scheduler` changes it."""
        self._shared = checks.shared_folders(share)
        self._cwd = Path.cwd()
        self._pids: dict[str, int] = {}
        self._stack = ExitStack()

    def __enter__(self) -> IsolatedHost:
        with readable_errors(), ExitStack() as stack:
            deadline = Deadline(_SECONDS)
            _forget_abandoned_hosts()
            self._folder = folders.Folder.create(KIND, os.getpid())
            stack.callback(self._folder.remove)
            self._folder.write(hosts=self.names)
            stack.callback(self._pids.clear)
            booting = {name: self._boot(name, stack) for name in self.names}
            for name, unshare in booting.items():
                self._pids[name] = _first_process(unshare, deadline)
            self._wire(deadline)
            if self.names[1:]:
                self._start_ssh(deadline)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        with signals.postponed(), readable_errors():
            self._stack.close()

    def command(self, words: Words, on: str | None = None) -> list[str]:
        """What to run, outside, so that `words` run on the first host or the one named."""
        pid = self._pid(on)
        enter = ["--no-fork", f"--target={pid}", *_NAMESPACES, f"--wd=/proc/{pid}/root{self._cwd}"]
        return [checks.program("nsenter") or "nsenter", *enter, *_AS_CHILD, *map(str, words)]

    def run(
        self, words: Words, on: str | None = None, **options: Any
    ) -> subprocess.CompletedProcess[Any]:
        """`subprocess.run`, on a host."""
        return subprocess.run(self.command(words, on), **{"env": self.environment, **options})

    def path(self, path: str | os.PathLike[str], on: str | None = None) -> Path:
        """Where a host's file is seen from outside. A link to an absolute path leads out again."""
        return Path(f"/proc/{self._pid(on)}/root{self._cwd / path}")

    def start_scheduler(self, scheduler: str | None = None, **options: Any) -> str:
        """Start one in its standard places, on all hosts. Takes PrivateScheduler's options."""
        asked = {**order(scheduler, **options), "hosts": self.names}
        archive = asked["archive_dir"] and Path(asked["archive_dir"]).resolve()
        if archive and not any(map(archive.is_relative_to, self._shared)):
            raise UsageError(f"{archive} would go with the host; share it")
        if name := asked["baseline_name"]:
            # Export the machine's baseline to a file, since a saved baseline cannot be loaded under
            # another host name.
            asked["baseline_file"] = "/run/pbsreset-baseline"
            file = self.path(asked["baseline_file"])
            export_and_list_secrets(name, file, for_private=True, scheduler=scheduler)
        keepers = []
        # The first host goes last, so that it is closed first, while it can fetch the others' logs.
        for host in reversed(self.names):
            keepers.append(Keeper(asked, self.command([], host)))
            self._stack.callback(keepers[-1].close)
        for keeper in keepers:
            keeper.wait_until_ready()
        self.environment = aimed_environment(keeper.started, self.environment)
        started: str = keeper.started["scheduler"]
        self._folder.write(scheduler=f"{KIND} with {started}")
        return started

    def _pid(self, name: str | None) -> int:
        if (pid := self._pids.get(name or self.names[0])) is None:
            raise UsageError(f"no host {name or self.names[0]} is running")
        return pid

    def _boot(self, name: str, stack: ExitStack) -> subprocess.Popen[bytes]:
        plan = {
            "name": name,
            "outside": os.readlink("/proc/self/ns/mnt"),
            "stage": str(self._folder.path),
            "shared": list(map(str, [*self._shared, *map(folders.part, ("templates", "failed"))])),
            # Hide the other private schedulers' folders. Locks do not show through an overlay, so
            # they would look abandoned.
            "hidden": [str(self._folder.path.parent)],
        }
        script = [sys.executable, "-ISc", _RUN_BOOT, str(Path(__file__).parents[3])]
        options = [*_NAMESPACES, "--fork", "--kill-child", "--propagation=private"]
        unshare = subprocess.Popen(
            [checks.program("unshare") or "unshare", *options, *script, json.dumps(plan)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        stack.callback(self._end, name, unshare)
        return unshare

    def _end(self, name: str, unshare: subprocess.Popen[bytes]) -> None:
        """When process 1 ends, the kernel kills the rest, and only then lets unshare go on."""
        # A fork of this process may hold the pipe open too.
        if name in self._pids and unshare.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self._pids[name], signal.SIGKILL)
        try:
            unshare.communicate(timeout=_SECONDS)
        except subprocess.TimeoutExpired:
            raise Deadline(0).expired(f"the processes of the host {name} to end") from None

    def _wire(self, deadline: Deadline) -> None:
        nsswitch = Path("/etc/nsswitch.conf")
        sources = nsswitch.read_text(errors="surrogateescape") if nsswitch.exists() else ""
        for name, script in zip(self.names, wiring.links(list(self._pids.values()))):
            ip = [checks.program("ip") or "ip", "-batch", "-"]
            enter = [checks.program("nsenter") or "nsenter", f"--target={self._pid(name)}", "--net"]
            commands.run([*enter, *ip], deadline, script, None, {}, True)
            files = {ISOLATION_MARKER: "", **wiring.name_files(name, self.names, sources)}
            for path, text in files.items():
                self._write(name, path, text, 0o644)

    def _start_ssh(self, deadline: Deadline) -> None:
        pairs = []
        for key in ("/run/key1", "/run/key2"):
            words = ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key]
            commands.run(self.command(words), deadline, "", None, {}, True)
            pairs.append((self.path(key).read_text(), self.path(key + ".pub").read_text()))
        for name in self.names:
            for path, (text, mode) in wiring.ssh_files(*pairs).items():
                self._write(name, path, text, mode)
            self.path("/run/sshd", name).mkdir(mode=0o755, exist_ok=True)
            commands.run(self.command([wiring.SSHD], name), deadline, "", None, {}, True)

    def _write(self, name: str, path: str, text: str, mode: int) -> None:
        file = self.path(path, name)
        if file.parent.is_symlink():
            raise Refused(f"cannot make an isolated host, since {Path(path).parent} is a link")
        if not file.parent.exists():
            file.parent.mkdir()
            file.parent.chmod(0o755)
        # Unlink first, so as not to write through a link to one of the machine's files.
        file.unlink(missing_ok=True)
        file.write_text(text, errors="surrogateescape")
        file.chmod(mode)


def _first_process(unshare: subprocess.Popen[bytes], deadline: Deadline) -> int:
    assert unshare.stdout
    if not select.select([unshare.stdout], [], [], deadline.remaining())[0]:
        unshare.kill()
        raise deadline.expired("the isolated host's file systems to be mounted")
    if (line := unshare.stdout.readline()) != b"ready\n":
        said = (line + unshare.stdout.read()).decode(errors="replace").strip()
        raise Refused(f"cannot make an isolated host: {said}")
    return next(one.pid for one in processes.scan() if one.parent == unshare.pid)


def _forget_abandoned_hosts() -> None:
    """Their processes ended with their owner, so only the record is left."""
    for folder in folders.abandoned():
        is_host = read_record(folder.path).get("scheduler", KIND).startswith(KIND)
        (folder.remove if is_host else folder.release)()

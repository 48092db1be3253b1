"""A Slurm of the caller's own: started, loaded and watched with none of pbsreset's code."""

from __future__ import annotations

import os
import pwd
import shutil
import socket
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil

from benchmark import shell, timing

# The scheduler's parameters are those of a private Slurm, so that neither start has the advantage.
_SETTINGS = """\
ClusterName=benchmark
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={port}
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={root}/auth/socket
StateSaveLocation={root}/state
SlurmdSpoolDir={root}/spool/%n
SlurmctldLogFile={root}/slurmctld.log
SlurmdLogFile={root}/slurmd-%n.log
SlurmctldPidFile={root}/slurmctld.pid
SlurmdPidFile={root}/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
MailProg=/bin/true
MaxJobCount=200000
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,bf_interval=1
{nodes}
PartitionName=debug Nodes=ALL Default=YES
"""
_WAIT_SECONDS = 600
_FOLDERS = ("state", "spool", "auth", "begun")
_DAEMONS = ("munged", "slurmctld", "slurmscriptd", "slurmd", "slurmdbd", "mariadbd")


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("", 0))
        return int(probe.getsockname()[1])


class HandMadeSlurm:
    """It points this process's SLURM_CONF at itself."""

    nodes: tuple[str, ...] = (socket.gethostname().partition(".")[0],)

    def __init__(self, cpus: int) -> None:
        self.root = Path(tempfile.mkdtemp(prefix="benchmark-"))
        self.user, self._cpus = pwd.getpwuid(os.geteuid()).pw_name, cpus
        self._loaded: list[psutil.Process] = []
        for name in [one for one in os.environ if one.startswith(("SLURM", "SQUEUE", "SCANCEL"))]:
            del os.environ[name]
        os.environ["SLURM_CONF"] = str(self.root / "slurm.conf")
        os.environ["PATH"] += ":/usr/sbin"
        self.version = shell.run("slurmd", "-V").split()[1]

    def start(self, saved_state: Path | None = None) -> None:
        root, host = self.root, socket.gethostname().partition(".")[0]
        for name in _FOLDERS:
            (root / name).mkdir(mode=0o700)
        if saved_state:
            shell.run("cp", "-alT", saved_state, root / "state")
        if not (root / "slurm.conf").exists():
            nodes = "\n".join(
                f"NodeName={node} NodeAddr=127.0.0.1 Port={free_port()} CPUs={self._cpus}"
                for node in self.nodes
            )
            places = {"root": root, "host": host, "port": free_port()}
            settings = _SETTINGS.format(user=self.user, nodes=nodes, **places)
            (root / "slurm.conf").write_text(settings + self.more_settings())
            plugin = "disabled" if self.version >= "24.05" else "cgroup/v1"
            (root / "cgroup.conf").write_text(f"CgroupPlugin={plugin}\n")
        (root / "auth/key-file").touch(0o600)
        (root / "auth/key-file").write_bytes(os.urandom(128))
        options = ("socket", "key-file", "pid-file", "log-file", "seed-file")
        shell.run("munged", "--force", *(f"--{one}={root}/auth/{one}" for one in options))
        self.start_accounting()
        shell.run("slurmctld")
        timing.wait_until(self._controller_is_down, _WAIT_SECONDS)
        shell.run("sh", "-c", 'for node; do slurmd -N "$node" & done; wait', "sh", *self.nodes)

    def more_settings(self) -> str:
        """For a subclass: further lines of slurm.conf."""
        return ""

    def start_accounting(self) -> None:
        """For a subclass: called when munged runs, and before slurmctld does."""

    def _controller_is_down(self) -> str | None:
        return (
            None if "is UP" in shell.run("scontrol", "ping", check=False) else "slurmctld is down"
        )

    def stop(self) -> None:
        def killed() -> str | None:
            for process in (left := self._processes()):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            psutil.wait_procs(left, 0.1)
            return f"{len(left)} processes live" if left else None

        timing.wait_until(killed, _WAIT_SECONDS)
        for name in _FOLDERS:
            shutil.rmtree(self.root / name, ignore_errors=True)

    def start_afresh(self) -> None:
        """The least that a reset could do: it knows the processes, and keeps and checks nothing."""
        files = ["auth/pid-file", "slurmctld.pid", *(f"slurmd-{node}.pid" for node in self.nodes)]
        daemons = [psutil.Process(int((self.root / name).read_text())) for name in files]
        for process in [*daemons, *self._loaded]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(daemons, _WAIT_SECONDS)
        aside = Path(tempfile.mkdtemp(dir=self.root))
        for name in _FOLDERS:
            (self.root / name).rename(aside / name)
        self.start()

    def close(self) -> None:
        self.stop()
        shutil.rmtree(self.root)

    def load_idle(self) -> None:
        self.stop()
        self.start()
        timing.wait_until(self.observe, _WAIT_SECONDS)

    def load_running(self, count: int, prelude: str) -> None:
        self.load_idle()
        self._submit(count, f"{prelude}\n: > {self.root}/begun/$$\nexec sleep 1800")

        def not_begun() -> str | None:
            begun = len(os.listdir(self.root / "begun"))
            return f"{begun} jobs have begun" if begun < count else None

        timing.wait_until(not_begun, _WAIT_SECONDS)
        self._loaded = self.job_processes()

    def load_held(self, count: int) -> None:
        """They are submitted once. Each run then starts from a copy of the saved state."""
        saved = self.root / "held"
        if not saved.exists():
            self.load_idle()
            self._submit(count, "true", "--hold")
            controller = psutil.Process(int((self.root / "slurmctld.pid").read_text()))
            controller.terminate()
            controller.wait(_WAIT_SECONDS)
            (self.root / "state").rename(saved)
        self.stop()
        self.start(saved)
        timing.wait_until(self._node_is_not_idle, _WAIT_SECONDS)

    def _submit(self, count: int, text: str, *options: str) -> None:
        def one(_: int) -> None:
            shell.run("sbatch", "--output=/dev/null", *options, stdin=f"#!/bin/sh\n{text}\n")

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(one, range(count)))

    def _processes(self) -> list[psutil.Process]:
        found = []
        for process in psutil.process_iter(["name", "status"]):
            name = process.info["name"]
            if name in (*_DAEMONS, "slurmstepd", "sleep", "slurm_script"):
                with suppress(psutil.Error):
                    # slurmstepd writes its title over its environment, but works beside the logs.
                    is_ours = process.environ().get("SLURM_CONF") == str(self.root / "slurm.conf")
                    is_ours = is_ours or process.cwd() == str(self.root)
                    if is_ours and process.info["status"] != psutil.STATUS_ZOMBIE:
                        found.append(process)
        return found

    def job_processes(self) -> list[psutil.Process]:
        return [process for process in self._processes() if process.info["name"] not in _DAEMONS]

    def observe(self) -> str | None:
        """Finished jobs may stay listed, since scancel cannot remove them."""
        # The cheap check comes first, so that watching takes little from the contender.
        while self._loaded:
            with suppress(psutil.NoSuchProcess):
                if self._loaded[-1].status() != psutil.STATUS_ZOMBIE:
                    return f"process {self._loaded[-1].pid} lives"
            self._loaded.pop()
        if listed := shell.run("squeue", "-aho", "%A").split():
            return f"{len(listed)} jobs are listed"
        left = self.job_processes()
        return f"{len(left)} processes live" if left else self._node_is_not_idle()

    def _node_is_not_idle(self) -> str | None:
        state = shell.run("sinfo", "-ho", "%a %T").strip()
        return None if state == "up idle" else f"the partition and its node are {state}"

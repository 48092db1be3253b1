"""Sets up a private Slurm for any user, with a munged and a key of its own."""

from __future__ import annotations

import os
import pwd
import shlex
import socket
from pathlib import Path

from pbsreset.plugin import PrivatePlace, Refused, SchedulerContext
from pbsreset.schedulers.slurm import commands
from pbsreset.schedulers.slurm.cluster import SlurmCluster
from pbsreset.schedulers.slurm.onhost.layout import OWN_MUNGE_FOLDER
from pbsreset.toolkit import machine
from pbsreset.toolkit.onhost import files

_SETTINGS = """\
ClusterName=private{ports[0]}
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
SlurmUser={user}
SlurmdUser={user}
AuthType=auth/munge
CredType=cred/munge
AuthInfo=socket={munge}/socket
FirstJobId={first_job}
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldLogFile={folder}/log/slurmctld.log
SlurmdLogFile={folder}/log/slurmd.log
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid

# Leave the machine as it is: no cgroups, no pinning, no mail.
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MailProg=/bin/true

# Believe the node's line, and count only CPUs, so that a job may ask for any memory.
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
ReturnToService=2

# Start jobs without the pauses that a busy cluster needs.
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,bf_interval=1

# Reject a job that can never run, such as one for two nodes. It would otherwise wait for ever.
EnforcePartLimits=ALL

NodeName={host} NodeAddr=127.0.0.1 CPUs={cpus} RealMemory={megabytes}
PartitionName=debug Nodes=ALL Default=YES
"""
# A terabyte: the node claims more memory than any test asks for.
_MEGABYTES = 1 << 20
_KEY_BYTES = 128
# A socket's path holds 107 bytes. Each step's ends in its job and its own number.
_LONGEST_SOCKET, _LONGEST_ENDING = 107, "_67108863.4294967291"


class PrivateSlurm:
    needs_root = False
    has_standard_places = False
    variables = commands.VARIABLES

    def __init__(self, context: SchedulerContext) -> None:
        self._context = context
        self._prefix = commands.find_prefix("sbin/slurmctld")
        for program in ("sbin/slurmd", "bin/sbatch"):
            if not (self._prefix / program).exists():
                raise Refused(f"a private Slurm also needs {self._prefix / program}")
        machine.prefix_of("MUNGE", "sbin/munged", [str(self._prefix)], ["/usr", "/usr/local"])

    def environment(self, place: PrivatePlace) -> dict[str, str]:
        conf = place.folder / "slurm/slurm.conf"
        return {"SLURM_CONF": str(conf), "PATH": machine.path_with(self._prefix)}

    def start(self, place: PrivatePlace) -> None:
        folder, host = place.folder / "slurm", socket.gethostname().partition(".")[0]
        cpus, munge = place.cpus or os.cpu_count() or 1, folder / OWN_MUNGE_FOLDER
        longest = os.fsencode(f"{folder}/spool/{host}{_LONGEST_ENDING}")
        if len(longest) > _LONGEST_SOCKET or set(str(folder)) & set(' \t\n#%,"\\'):
            raise Refused(
                f"Slurm cannot use {folder}; name a short folder without spaces or punctuation "
                "in PBSRESET_PRIVATE_DIR"
            )
        for made in (folder, folder / "state", folder / "spool", folder / "log", munge):
            made.mkdir()
            made.chmod(0o755)
        # Only a slurmd of root's runs each job as its submitter. Any other's would run them all as
        # its owner, so nobody else may reach munged for the credential that the ports ask for.
        munge.chmod(0o700 if os.geteuid() else 0o755)
        files.write(f"{munge}/key", os.urandom(_KEY_BYTES), 0o600)
        settings = _SETTINGS.format(
            ports=place.ports,
            host=host,
            user=pwd.getpwuid(os.geteuid()).pw_name,
            munge=munge,
            first_job=place.first_job_number,
            folder=folder,
            cpus=cpus,
            megabytes=_MEGABYTES,
        )
        files.write(f"{folder}/slurm.conf", settings.encode(), 0o644)
        cluster = SlurmCluster(self._context)
        # slurmd always loads a cgroup plugin. Before 24.05, only that of version 1 stays idle.
        plugin = "disabled" if cluster.site.version >= "24.05" else "cgroup/v1"
        files.write(f"{folder}/cgroup.conf", f"CgroupPlugin={plugin}\n".encode(), 0o644)
        cluster.revive()

    def submission(self, script: Path) -> tuple[list[str], str]:
        wrapper = f"#!/bin/sh\nexec /bin/sh {shlex.quote(str(script))}\n"
        return ["sbatch", "--output=/dev/null"], wrapper

    def clean_up(self, place: PrivatePlace) -> None:
        """It has nothing outside its folder."""

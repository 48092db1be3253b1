"""Writes a private Slurm's configuration files, and makes the folders that they name."""

from __future__ import annotations

import os
import pwd
import shutil
import socket
from collections.abc import Mapping, Sequence
from contextlib import suppress
from ipaddress import IPv4Address
from pathlib import Path

from pbsreset.plugin import PrivatePlace, Refused
from pbsreset.schedulers.slurm import commands
from pbsreset.schedulers.slurm.confinement import HIDE_JOBS, SKIP_LOGINS, SUBMIT_SCRIPT
from pbsreset.schedulers.slurm.onhost.layout import (
    OWN_DATABASE_FOLDER,
    OWN_HOSTS_FILE,
    OWN_MUNGE_FOLDER,
)
from pbsreset.toolkit.onhost import files, host_names, procfs

CLUSTER = "private"
"""The same for all, since the database's template has tables that are named after it."""

_SETTINGS = """\
ClusterName={cluster}
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters={communication}
SlurmUser={owner}
SlurmdUser={user}
AuthType=auth/munge
CredType=cred/munge
AuthInfo=socket={munge}/socket
FirstJobId={first_job}
StateSaveLocation={folder}/state
SlurmdSpoolDir={spool}
TmpFS={spool}
SlurmctldLogFile={folder}/log/slurmctld.log
SlurmdLogFile={folder}/log/slurmd{each_node}.log
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd{each_node}.pid

# Do not affect the machine: use no cgroups, no CPU pinning and no mail.
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MailProg=/bin/true

# Trust the node's configured size over its hardware, and schedule by CPUs alone, so that a job may
# ask for any memory.
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
ReturnToService=2

# Start jobs without the pauses that a busy cluster needs.
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,bf_interval=1

# Reject a job that can never run, such as one for too many nodes. It would otherwise wait for ever.
EnforcePartLimits=ALL

# For `pbsreset end --as preempted`. Each partition is exempt until then.
PreemptType=preempt/partition_prio
PreemptMode=CANCEL

"""
_CPUS = 8
# A terabyte: a node claims more memory than any test asks for.
_MEGABYTES = 1 << 20
_KEY_BYTES = 128
_FIRST_ADDRESS = IPv4Address("127.1.0.1")
# A socket's path holds 107 bytes, and a step's socket ends in the job and step numbers.
_LONGEST_SOCKET, _LONGEST_ENDING = 107, "_67108863.4294967291"
_LONGEST_MPI_SOCKET = "stepd.slurm.pmix.67108863.99999"
_LONGEST_FOLDER = _LONGEST_SOCKET - len(f"/{OWN_DATABASE_FOLDER}/socket")
_WITHOUT_LOGIN = """\
-- sbatch --export asks slurmd for the user's login environment, which this slurmd cannot get.
function slurm_job_submit(job)
    if job.environment.SLURM_GET_USER_ENV then
        job.environment.SLURM_GET_USER_ENV = "0"
    end
    return slurm.SUCCESS
end

function slurm_job_modify()
    return slurm.SUCCESS
end
"""


def folder_of(place: PrivatePlace) -> Path:
    return place.folder / "slurm"


def make_folder(place: PrivatePlace) -> None:
    """Create all but the configuration files: subfolders, MUNGE's key, and the nodes' names."""
    folder, nodes = folder_of(place), _nodes(place)
    munge = folder / OWN_MUNGE_FOLDER
    spool = _spool(place)
    if set(str(folder)) & set(' \t\n#%,"\\') or len(os.fsencode(folder)) > _LONGEST_FOLDER:
        raise Refused(
            f"Slurm cannot use {folder}; name a short folder without spaces or punctuation "
            "in PBSRESET_PRIVATE_DIR"
        )
    if not _has_room_for_sockets(spool, nodes):
        raise Refused(
            f"the name {max(nodes, key=len)} is too long for Slurm's sockets; "
            "give a shorter one with --nodes"
        )
    spools = [folder / "spool" / node for node in nodes if nodes[1:]]
    for made in (folder, folder / "state", folder / "log", folder / "spool", munge, *spools):
        made.mkdir()
        made.chmod(0o755)
    if folder not in spool.parents:
        _short_link(place).symlink_to(folder / "spool")
    # Only a slurmd of root's runs each job as its submitter. Any other's would run them all as
    # its owner, so nobody else may reach munged for the credential that the ports ask for.
    munge.chmod(0o700 if os.geteuid() else 0o755)
    files.write(f"{munge}/key", os.urandom(_KEY_BYTES), 0o600)
    # Slurm lets everybody read a log of finished jobs, and creates it as SlurmUser.
    (folder / "log").chmod(0o700)
    for name in ("state", "log") if os.geteuid() == 0 else ():
        shutil.chown(folder / name, place.owner)
    if host_names.can_be_set():
        # Each node has an address of its own, so that a reverse look-up gives its name. They come
        # first, in case the machine knows hosts of the same names.
        lines = [f"{_FIRST_ADDRESS + number} {node}\n" for number, node in enumerate(place.nodes)]
        hosts = "".join(lines) + files.text("/etc/hosts")
        write(place, {OWN_HOSTS_FILE: hosts})


def remove_short_link(place: PrivatePlace) -> None:
    with suppress(OSError):
        if _short_link(place).readlink() == folder_of(place) / "spool":
            _short_link(place).unlink()


def configuration(place: PrivatePlace, version: str, accounting: str) -> dict[str, str]:
    """The text of each file. `accounting` is the lines of slurm.conf for that, if it has any."""
    folder = folder_of(place)
    main = _SETTINGS.format(
        cluster=CLUSTER,
        ports=place.ports,
        host=_short_host_name(),
        user=pwd.getpwuid(os.geteuid()).pw_name,
        owner=place.owner,
        munge=folder / OWN_MUNGE_FOLDER,
        first_job=place.first_job_number,
        folder=folder,
        spool=_spool(place),
        communication=communication_parameters(),
        each_node="-%n" if place.nodes[1:] else "",
    )
    main += accounting + _nodes_and_partitions(place) + (HIDE_JOBS if os.geteuid() == 0 else "")
    # slurmd always loads a cgroup plugin. Before 24.05, only that of version 1 stays idle.
    plugin = "disabled" if version >= "24.05" else "cgroup/v1"
    texts = {"slurm.conf": main, "cgroup.conf": f"CgroupPlugin={plugin}\n"}
    if _fails_at_logins(version):
        texts |= {"slurm.conf": main + SKIP_LOGINS, SUBMIT_SCRIPT: _WITHOUT_LOGIN}
    if place.gpus:
        texts["gres.conf"] = f"Name=gpu File={make_devices(place, 'gpu', place.gpus)}\n"
    return texts


def communication_parameters() -> str:
    """Since 25.11 the ports would also answer HTTP, to anybody. Older releases ignore the word."""
    try:
        socket.getaddrinfo("127.0.0.1", None, socket.AF_INET, flags=socket.AI_ADDRCONFIG)
    except socket.gaierror:
        # Slurm looks addresses up like this, which fails on a host that has only loopback. With
        # IPv6 on, it asks for any family, and gets its answer.
        return "disable_http,EnableIPv6"
    return "disable_http"


def _fails_at_logins(version: str) -> bool:
    """Whether slurmd would hold a job, or die, when asked for a user's login environment.

    That takes root, and since 23.11 a pid namespace. Before 25.05 an ordinary user's slurmd ran the
    job without.
    """
    if os.geteuid():
        fails = version >= "25.05"
    else:
        fails = version >= "23.11" and not procfs.has_capability(procfs.CAP_SYS_ADMIN)
    prefix = commands.find_prefix("sbin/slurmctld")
    patterns = ("lib*/slurm*/job_submit_lua.so", "lib/*-linux-*/slurm*/job_submit_lua.so")
    return fails and bool(files.matching(str(prefix), patterns))


def write(place: PrivatePlace, texts: Mapping[str, str]) -> None:
    for name, text in texts.items():
        files.write(str(folder_of(place) / name), os.fsencode(text), 0o644)


def make_devices(place: PrivatePlace, name: str, count: int) -> str:
    """Make fake devices, and return their `File=` for gres.conf.

    Slurm sets CUDA_VISIBLE_DEVICES only for device files, so these are links to /dev/null.
    """
    folder = folder_of(place) / "devices"
    folder.mkdir(exist_ok=True)
    for number in range(count):
        (folder / f"{name}{number}").symlink_to(os.devnull)
    return f"{folder}/{name}[0-{count - 1}]"


def _nodes_and_partitions(place: PrivatePlace) -> str:
    lines = ["GresTypes=gpu"] if place.gpus else []
    size = f"CPUs={place.cpus or _CPUS} RealMemory={_MEGABYTES}"
    size += f" Gres=gpu:{place.gpus}" if place.gpus else ""
    for number, node in enumerate(_nodes(place)):
        port = f" Port={place.ports_of_node(number)[0]}" if number else ""
        lines.append(f"NodeName={node} NodeAddr=127.0.0.1{port} {size}")
    first, *others = place.partitions or ["debug"]
    lines.append(f"PartitionName={first} Nodes=ALL Default=YES PreemptMode=OFF")
    lines += [f"PartitionName={name} Nodes=ALL PreemptMode=OFF" for name in others]
    return "".join(f"{line}\n" for line in lines)


def _nodes(place: PrivatePlace) -> Sequence[str]:
    return place.nodes or [_short_host_name()]


def _spool(place: PrivatePlace) -> Path:
    """SlurmdSpoolDir. It goes through a short link if the steps' sockets would not fit otherwise.

    It is also TmpFS, where PMIx makes a folder for each step that two nodes cannot share.
    """
    each_node = "%n" if place.nodes[1:] else ""
    usual = folder_of(place) / "spool" / each_node
    return usual if _has_room_for_sockets(usual, _nodes(place)) else _short_link(place) / each_node


def _has_room_for_sockets(spool: Path, nodes: Sequence[str]) -> bool:
    node = max(nodes, key=len)
    longest = max(node + _LONGEST_ENDING, _LONGEST_MPI_SOCKET, key=len)
    return len(os.fsencode(f"{spool}/{longest}".replace("%n", node))) <= _LONGEST_SOCKET


def _short_link(place: PrivatePlace) -> Path:
    """Just short enough for the longest host name."""
    return Path("/tmp", place.folder.parent.name.replace("-private", ""))


def _short_host_name() -> str:
    return socket.gethostname().partition(".")[0]

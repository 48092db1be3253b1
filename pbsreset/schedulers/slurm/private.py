"""Sets up a private Slurm for any user, with a munged and a key of its own."""

from __future__ import annotations

import os
import pwd
import shlex
import shutil
import socket
from pathlib import Path

from pbsreset.plugin import PrivatePlace, Refused, SchedulerContext
from pbsreset.schedulers.slurm import commands
from pbsreset.schedulers.slurm.cluster import SlurmCluster
from pbsreset.schedulers.slurm.confinement import HIDE_JOBS
from pbsreset.schedulers.slurm.onhost.conf import USUAL_FILES
from pbsreset.schedulers.slurm.onhost.layout import OWN_MUNGE_FOLDER
from pbsreset.toolkit import machine
from pbsreset.toolkit.onhost import files

_SETTINGS = """\
ClusterName=private{ports[0]}
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
SlurmUser={owner}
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

# Reject a job that can never run, such as one for two nodes. It would otherwise wait for ever.
EnforcePartLimits=ALL

NodeName={host} NodeAddr=127.0.0.1 CPUs={cpus} RealMemory={megabytes}
PartitionName=debug Nodes=ALL Default=YES
"""
# A terabyte: the node claims more memory than any test asks for.
_MEGABYTES = 1 << 20
_KEY_BYTES = 128
# A socket's path holds 107 bytes, and a step's socket ends in the job and step numbers.
_LONGEST_SOCKET, _LONGEST_ENDING = 107, "_67108863.4294967291"
_COMMANDS = (
    *("sacct", "sacctmgr", "salloc", "sattach", "sbatch", "sbcast", "scancel", "scontrol"),
    *("scrontab", "sdiag", "sinfo", "sprio", "squeue", "sreport", "srun", "sshare", "sstat"),
    "strigger",
)
# What follows SLURM_ in the variables that the commands of 22.05 to 26.05 read. Most are srun's
# options, which a job of the machine's Slurm also hands down. Any other is the suite's own.
_READ_BY_COMMANDS = """
    CONF CONF_SERVER CONFIG_FETCH CLUSTERS CLUSTER_NAME CLUSTER_CONSTRAINT WORKING_CLUSTER JWT SACK_
    JOBID JOB_ID JOB_ACCOUNT JOB_CPUS_PER_NODE JOB_END_TIME JOB_GID JOB_GROUP JOB_LICENSES JOB_NAME
    JOB_NODELIST JOB_NUM_NODES JOB_PARTITION JOB_QOS JOB_RESERVATION JOB_SEGMENT_SIZE JOB_SLUID
    JOB_START_TIME JOB_UID JOB_USER ARRAY_ HET_SIZE PACK_SIZE STEPID STEP_ STEPMGR SRUN_ SUBMIT_DIR
    SUBMIT_HOST PROCID LOCALID NODEID GTIDS TASK_PID NODELIST NODE_ALIASES LAUNCH_NODE_IPADDR
    ACCOUNT ACCTG_FREQ ARBITRARY_NODELIST BCAST BCAST_EXCLUDE BITSTR_LEN BURST_BUFFER COMPRESS
    CONSOLIDATE_SEGMENTS CONSTRAINT CONTAINER CONTAINER_ID CONTAINER_TYPE CORE_SPEC CPUS_ON_NODE
    CPUS_PER_ CPU_BIND CPU_BIND_ CPU_FREQ_REQ DEBUG DEBUG_FLAGS DELAY_BOOT DEPENDENCY DISABLE_STATUS
    DISTRIBUTION DIST_PLANESIZE EPILOG EXACT EXCLUSIVE EXIT_ERROR EXIT_IMMEDIATE EXPORT_ENV
    EXTERNAL_LAUNCHER GET_USER_ENV GPUS GPUS_PER_ GPU_BIND GPU_FREQ GRES GRES_FLAGS HINT HOSTFILE
    IMMEDIATE KILL_BAD_EXIT LABELIO MEM_BIND MEM_BIND_ MEM_PER_ MPI_TYPE NCORES_PER_SOCKET NETWORK
    NNODES NO_KILL NPROCS NSOCKETS_PER_NODE NTASKS NTASKS_PER_ OOM_KILL_STEP OPEN_MODE OVERCOMMIT
    OVERLAP PARTITION PMI_ POWER PRIO_PROCESS PROFILE PROLOG PTY_ QOS REMOTE_CWD REQ_SWITCH
    RESERVATION RESV_PORTS RLIMIT_ SEND_LIBS SIGNAL SPANK_ SPREAD_JOB SPREAD_SEGMENTS STDERRMODE
    STDINMODE STDOUTMODE TASKS_PER_NODE TASK_EPILOG TASK_PROLOG THREADS THREADS_PER_CORE THREAD_SPEC
    TIMELIMIT TIME_FORMAT TRES_BIND TRES_PER_TASK UMASK UNBUFFEREDIO USE_MIN_NODES WAIT WAIT4SWITCH
    WCKEY WORKING_DIR
"""
_VARIABLES = (
    *(f"SLURM_{ending}" for ending in _READ_BY_COMMANDS.split()),
    *(f"{command.upper()}_" for command in _COMMANDS),
    *("SLURMD_NODENAME", "SLURMD_DEBUG", "SLURMDBD_CONF"),
)


class PrivateSlurm:
    needs_root = False
    has_standard_places = False
    variables = _VARIABLES
    commands = _COMMANDS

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

    def standard_files(self, place: PrivatePlace) -> dict[Path, Path]:
        usual = dict.fromkeys([*USUAL_FILES, f"{self._prefix}/etc/slurm.conf"])
        return dict.fromkeys(map(Path, usual), place.folder / "slurm/slurm.conf")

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
            owner=place.owner,
            munge=munge,
            first_job=place.first_job_number,
            folder=folder,
            cpus=cpus,
            megabytes=_MEGABYTES,
        )
        if os.geteuid() == 0:
            settings += HIDE_JOBS
            shutil.chown(folder / "state", place.owner)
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

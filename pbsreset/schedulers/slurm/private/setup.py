"""Sets up a private Slurm for any user, with a munged and a key of its own."""

from __future__ import annotations

import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pbsreset.plugin import PrivatePlace, Refused, ResetFailed, SchedulerContext
from pbsreset.plugin.sites import SiteCopy, Typed
from pbsreset.schedulers.slurm import commands
from pbsreset.schedulers.slurm.cluster import SlurmCluster
from pbsreset.schedulers.slurm.onhost.conf import USUAL_FILES
from pbsreset.schedulers.slurm.private import accounting, settings
from pbsreset.toolkit import machine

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
    shape_options = ("cpus", "nodes", "gpus", "partitions", "accounting")
    known_releases: tuple[str, ...] = ("22.05.", "24.11.")

    def __init__(self, context: SchedulerContext) -> None:
        self._context = context
        self._prefix = commands.find_prefix("sbin/slurmctld")
        for program in ("sbin/slurmd", "bin/sbatch"):
            if not (self._prefix / program).exists():
                raise Refused(f"a private Slurm also needs {self._prefix / program}")
        machine.prefix_of("MUNGE", "sbin/munged", [str(self._prefix)], ["/usr", "/usr/local"])

    def release(self) -> str:
        return commands.version_of(self._prefix / "sbin/slurmctld", self._context)

    def environment(self, place: PrivatePlace) -> dict[str, str]:
        conf = place.folder / "slurm/slurm.conf"
        return {"SLURM_CONF": str(conf), "PATH": machine.path_with(self._prefix)}

    def standard_files(self, place: PrivatePlace) -> dict[Path, Path]:
        usual = dict.fromkeys([*USUAL_FILES, f"{self._prefix}/etc/slurm.conf"])
        return dict.fromkeys(map(Path, usual), place.folder / "slurm/slurm.conf")

    def failing_commands(self, place: PrivatePlace) -> dict[str, str]:
        obstacle = accounting.obstacle(place, self._prefix)
        return dict.fromkeys(accounting.COMMANDS, obstacle) if obstacle else {}

    def start(self, place: PrivatePlace) -> None:
        settings.make_folder(place)
        has_accounting = not accounting.obstacle(place, self._prefix)
        lines = accounting.set_up(place) if has_accounting else ""
        settings.write(place, settings.configuration(place, self.release(), lines))
        cluster = SlurmCluster(self._context)
        if cluster.own_database:
            try:
                cluster.own_database.renew()
                cluster.own_database.start()
            except (OSError, ResetFailed) as error:
                remedy = "to go without it, add --no-accounting"
                raise ResetFailed(f"could not start accounting; {remedy}\n  {error}") from None
        cluster.revive()

    def copy_of(self, file: Path, exported: Typed | None, shape: Mapping[str, Any]) -> SiteCopy:
        from pbsreset.schedulers.slurm.private.site import SmallCopy

        return SmallCopy(self._context, file, exported, shape)

    def submission(self, script: Path) -> tuple[list[str], str]:
        wrapper = f"#!/bin/sh\nexec /bin/sh {shlex.quote(str(script))}\n"
        return ["sbatch", "--output=/dev/null"], wrapper

    def clean_up(self, place: PrivatePlace) -> None:
        settings.remove_short_link(place)

"""Sets up a private HTCondor pool on loopback: root's, or an ordinary user's personal one."""

from __future__ import annotations

import os
import pwd
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from pbsreset.plugin import PrivatePlace, SchedulerContext
from pbsreset.schedulers.htcondor.daemons import Pool, load_config
from pbsreset.toolkit import machine

_FOLDERS = ("log", "spool", "execute", "lock", "run")
_SETTINGS = """\
RELEASE_DIR = {prefix}
LIBEXEC = {libexec}
LOCAL_DIR = {local}
LOG = $(LOCAL_DIR)/log
SPOOL = $(LOCAL_DIR)/spool
EXECUTE = $(LOCAL_DIR)/execute
LOCK = $(LOCAL_DIR)/lock
RUN = $(LOCAL_DIR)/run
PROCD_ADDRESS = $(RUN)/procd_pipe
CREATE_LOCKS_ON_LOCAL_DISK = false
LOCAL_CONFIG_FILE =
LOCAL_CONFIG_DIR = {folder}/config.d
USER_CONFIG_FILE =
DAEMON_LIST = MASTER COLLECTOR NEGOTIATOR SCHEDD STARTD
SCHEDD_NAME = private{port}
SCHEDD_CLUSTER_INITIAL_VALUE = {first_job}

CONDOR_HOST = 127.0.0.1
COLLECTOR_HOST = 127.0.0.1:{port}
NETWORK_INTERFACE = 127.0.0.1
BIND_ALL_INTERFACES = false
USE_SHARED_PORT = false
SEC_DEFAULT_AUTHENTICATION = REQUIRED
SEC_DEFAULT_AUTHENTICATION_METHODS = FS
ALLOW_READ = {users}
ALLOW_WRITE = {users}
ALLOW_DAEMON = {owners}
ALLOW_NEGOTIATOR = {owners}
ALLOW_ADMINISTRATOR = {owners}

# Make the owner a manager of the queue, and lead a job's own commands to this pool. A line that
# uses one of these two macros stays when a baseline is imported.
PBSRESET_OWNER = {owner}
PBSRESET_CONFIG = {folder}/condor_config
QUEUE_SUPER_USERS = root, condor, $(PBSRESET_OWNER)
STARTER_JOB_ENVIRONMENT = "CONDOR_CONFIG='$(PBSRESET_CONFIG)'"

# Do not affect the machine.
ENABLE_KERNEL_TUNING = false
BASE_CGROUP =
MOUNT_UNDER_SCRATCH =
MAIL = /bin/true
RUNBENCHMARKS = false

# Start jobs and DAGs without the pauses that a busy pool needs.
NEGOTIATOR_INTERVAL = 1
NEGOTIATOR_MIN_INTERVAL = 0
NEGOTIATOR_CYCLE_DELAY = 0
SCHEDD_MIN_INTERVAL = 0
UPDATE_INTERVAL = 2
DAGMAN_USER_LOG_SCAN_INTERVAL = 1
DAGMAN_USE_STRICT = 0
"""
# Enough megabytes for each claimed CPU that memory does not limit the number of jobs.
_MEMORY_PER_CPU = 2048
_OTHER_COMMANDS = ("htcondor", "condor_on", "condor_off", "condor_reconfig", "condor_restart")
_STANDARD_FILES = ("/etc/condor/condor_config", "/usr/local/etc/condor_config")


class PrivateHTCondor:
    needs_root = False
    has_standard_places = False
    variables = (
        *("CONDOR_CONFIG", "CONDOR_IDS", "CONDOR_INHERIT", "CONDOR_PRIVATE_INHERIT"),
        *("CONDOR_PARENT_ID", "CONDOR_PROCD_", "_CONDOR_", "_condor_"),
    )

    def __init__(self, context: SchedulerContext) -> None:
        self._context = context
        usual = ["/usr", "/usr/local", "/opt/condor"]
        self._prefix = machine.prefix_of("HTCondor", "sbin/condor_master", [], usual)
        clients = [path.name for path in self._prefix.glob("bin/condor_*")]
        self.commands: Sequence[str] = [*clients, *_OTHER_COMMANDS]

    def environment(self, place: PrivatePlace) -> dict[str, str]:
        return {
            "CONDOR_CONFIG": str(place.folder / "condor_config"),
            "PATH": machine.path_with(self._prefix),
        }

    def standard_files(self, place: PrivatePlace) -> dict[Path, Path]:
        return dict.fromkeys(map(Path, _STANDARD_FILES), place.folder / "condor_config")

    def start(self, place: PrivatePlace) -> None:
        account, local = _account(), place.folder / "condor"
        for folder in (local, *(local / name for name in _FOLDERS)):
            folder.mkdir()
            os.chown(folder, account.pw_uid, account.pw_gid)
        is_root = os.geteuid() == 0
        # Tests that run as root must submit as other users, so only root's own pool is open to
        # them. Whoever may submit can also read every job, in the queue or in the history file.
        is_shared = place.owner == "root"
        if not is_shared:
            os.chown(local, -1, pwd.getpwnam(place.owner).pw_gid)
            local.chmod(0o750 if is_root else 0o700)
        names = dict.fromkeys([place.owner, account.pw_name, "condor", "root"])
        owners = ", ".join(f"{name}@*" for name in names)
        libexec = self._prefix / "libexec"
        settings = _SETTINGS.format(
            prefix=self._prefix,
            libexec=next(filter(Path.exists, [libexec / "condor"]), libexec),
            local=local,
            folder=place.folder,
            port=place.ports[0],
            first_job=place.first_job_number,
            owners=owners,
            owner=place.owner,
            users="*" if is_shared else owners,
        )
        if is_root:
            settings += f"CONDOR_IDS = {account.pw_uid}.{account.pw_gid}\n"
        if place.cpus:
            settings += _size(place.cpus)
        (place.folder / "config.d").mkdir()
        (place.folder / "condor_config").write_text(settings)
        Pool(self._context, load_config(self._context)).revive()

    def set_cpus(self, count: int) -> None:
        """Only a baseline can have changed the number. The last file overrules it."""
        config = load_config(self._context)
        if config["NUM_CPUS"] == str(count):
            return
        Path(config.words("LOCAL_CONFIG_DIR")[-1], "zz-cpus").write_text(_size(count))
        pool = Pool(self._context, load_config(self._context))
        pool.stop()
        pool.revive()

    def submission(self, script: Path) -> tuple[list[str], str]:
        lines = ["executable = /bin/sh", f"arguments = {script}", "transfer_executable = false"]
        return ["condor_submit", "-"], "\n".join([*lines, "queue\n"])

    def clean_up(self, place: PrivatePlace) -> None:
        """It has nothing outside its folder."""


def _size(cpus: int) -> str:
    return f"NUM_CPUS = {cpus}\nMEMORY = {cpus * _MEMORY_PER_CPU}\n"


def _account() -> pwd.struct_passwd:
    """Who owns the pool's files. HTCondor does not let that be root."""
    if os.geteuid():
        return pwd.getpwuid(os.geteuid())
    with suppress(KeyError):
        return pwd.getpwnam("condor")
    return pwd.getpwnam("daemon")

"""Configures a private Slurm's slurmdbd and MariaDB. `database.py` fills and runs them."""

from __future__ import annotations

import os
import shutil
import socket
from pathlib import Path

from pbsreset.plugin import PrivatePlace
from pbsreset.schedulers.slurm import database
from pbsreset.schedulers.slurm.confinement import USE_OWN_DATABASE
from pbsreset.schedulers.slurm.onhost import layout
from pbsreset.schedulers.slurm.private.settings import communication_parameters, folder_of
from pbsreset.toolkit import machine
from pbsreset.toolkit.onhost import files

COMMANDS = ("sacct", "sacctmgr", "sreport", "sshare")
"""Those that fail without it."""

_MYSQL_PLUGIN = [f"lib*/{between}slurm*/accounting_storage_mysql.so" for between in ("", "*/")]
_FOR_SLURM = """\
AccountingStorageHost=127.0.0.1
AccountingStoragePort={port}
AccountingStoragePass={munge}
AccountingStoreFlags=job_comment,job_env,job_script
JobAcctGatherType=jobacct_gather/linux
"""
_FOR_SLURMDBD = """\
DbdHost=localhost
DbdPort={port}
SlurmUser={owner}
AuthType=auth/munge
AuthInfo=socket={munge}
LogFile={folder}/log/slurmdbd.log
PidFile={folder}/slurmdbd.pid
StorageType=accounting_storage/mysql
StorageHost=localhost
StorageLoc={schema}
# Started by hand, slurmdbd finds the machine's own MariaDB. That admits root, but not this user.
StorageUser=pbsreset-private
"""


def obstacle(place: PrivatePlace, prefix: Path) -> str | None:
    """Why this Slurm has no accounting, and how to get it."""
    if not place.accounting:
        return "this private Slurm was started without accounting"
    missing = {}
    # Only a slurmdbd of this very installation will do. A build from source may lack the plugin.
    if not ((prefix / "sbin/slurmdbd").exists() and files.matching(str(prefix), _MYSQL_PLUGIN)):
        missing["slurmdbd"] = f"slurmdbd with its MySQL plugin in {prefix}"
    if not os.path.exists(layout.program(str(prefix / "sbin"), layout.MARIADBD)):
        missing["mariadb-server-core"] = "MariaDB's server"
    if not missing:
        return None
    return (
        f"a private Slurm has accounting once you install {', and '.join(missing.values())}; "
        f"on Debian or Ubuntu: apt-get install {' '.join(missing)}"
    )


def set_up(place: PrivatePlace) -> str:
    """Write slurmdbd.conf, make the database's folder, and return the lines for slurm.conf."""
    folder = folder_of(place)
    values = {"port": place.ports[2], "munge": folder / layout.OWN_MUNGE_FOLDER / "socket"}
    text = _FOR_SLURMDBD.format(**values, owner=place.owner, folder=folder, schema=database.SCHEMA)
    # slurmdbd listens on every address, or else on that of its host name. In a namespace of its
    # own that name is localhost.
    has_namespace = (folder / layout.OWN_HOSTS_FILE).exists()
    is_local = has_namespace or machine.addresses(socket.gethostname()) == {"127.0.0.1"}
    text += f"CommunicationParameters={communication_parameters()}{',NoInAddrAny' * is_local}\n"
    # Root's Slurm takes jobs from all users, and shows each only their own.
    text += "PrivateData=jobs,usage\n" if os.geteuid() == 0 else ""
    files.write(f"{folder}/slurmdbd.conf", os.fsencode(text), 0o600)
    # MariaDB has no port and asks for no password. This folder keeps others from its socket.
    own = folder / layout.OWN_DATABASE_FOLDER
    own.mkdir(0o700)
    (own / database.TEMPLATES_LINK).symlink_to(place.templates)
    if os.geteuid() == 0:
        for path in (own, folder / "slurmdbd.conf"):
            shutil.chown(path, place.owner)
    lines = USE_OWN_DATABASE + _FOR_SLURM.format(**values)
    return lines + ("AccountingStorageTRES=gres/gpu\n" if place.gpus else "")

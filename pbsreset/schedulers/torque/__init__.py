"""The plugin for Torque. The rest of it is imported only once it has been chosen."""

import os

named_by = ("PBS_SERVER_HOME",)


def home() -> str:
    return os.environ.get("PBS_SERVER_HOME") or "/var/spool/torque"


def detect() -> bool:
    return os.path.exists(f"{home()}/server_name")


def load() -> type:
    from pbsreset.schedulers.torque.scheduler import Torque

    return Torque

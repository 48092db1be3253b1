"""The plugin for Torque. The rest of it is imported only once it has been chosen."""

import os

from pbsreset.schedulers.torque.onhost import home_folder

named_by = ("PBS_SERVER_HOME",)


def detect() -> bool:
    return os.path.exists(f"{home_folder()}/server_name")


def load() -> type:
    from pbsreset.schedulers.torque.scheduler import Torque

    return Torque

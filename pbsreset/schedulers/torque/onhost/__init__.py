"""The parts of the Torque plugin that also run on the other execution hosts."""

import os


def home_folder() -> str:
    return os.environ.get("PBS_SERVER_HOME") or "/var/spool/torque"

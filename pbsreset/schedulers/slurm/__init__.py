"""The plugin for Slurm. The rest of it is imported only once it has been chosen."""

import os

USUAL_FILES = (
    "/etc/slurm/slurm.conf",
    "/etc/slurm-llnl/slurm.conf",
    "/usr/local/etc/slurm.conf",
    "/run/slurm/conf/slurm.conf",
)

named_by = ("SLURM_CONF", "SLURM_CONF_SERVER")


def conf_file() -> str:
    usual = next(filter(os.path.exists, USUAL_FILES), USUAL_FILES[0])
    return os.path.abspath(os.environ.get("SLURM_CONF") or usual)


def detect() -> bool:
    return os.path.exists(conf_file())


def load() -> type:
    from pbsreset.schedulers.slurm.scheduler import Slurm

    return Slurm

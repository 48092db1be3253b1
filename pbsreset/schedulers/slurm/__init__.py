"""The plugin for Slurm. The rest of it is imported only once it has been chosen."""

import os

from pbsreset.schedulers.slurm.onhost.conf import conf_file

named_by = ("SLURM_CONF", "SLURM_CONF_SERVER")


def detect() -> bool:
    return os.path.exists(conf_file())


def load() -> type:
    from pbsreset.schedulers.slurm.scheduler import Slurm

    return Slurm

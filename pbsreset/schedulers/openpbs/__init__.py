"""The plugin for OpenPBS. The rest of it is imported only once it has been chosen."""

import os

named_by = ("PBS_CONF_FILE",)


def detect() -> bool:
    return bool(os.environ.get("PBS_CONF_FILE")) or os.path.exists("/etc/pbs.conf")


def load() -> type:
    from pbsreset.schedulers.openpbs.scheduler import OpenPBS

    return OpenPBS

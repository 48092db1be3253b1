"""The plugin for HTCondor. The rest of it is imported only once it has been chosen."""

import os

named_by = ("CONDOR_CONFIG",)


def detect() -> bool:
    if chosen := os.environ.get("CONDOR_CONFIG"):
        return chosen == "ONLY_ENV" or os.path.exists(chosen)
    return any(map(os.path.exists, ["/etc/condor/condor_config", "/usr/local/etc/condor_config"]))


def load() -> type:
    from pbsreset.schedulers.htcondor.scheduler import HTCondor

    return HTCondor

"""The plugin for HTCondor. It only joins up the parts."""

import os

from pbsreset.plugin import Refused, Session


class HTCondor:
    def __init__(self, session: Session) -> None:
        raise Refused("the HTCondor plugin cannot reset anything yet")

    @staticmethod
    def detect() -> bool:
        return bool(os.environ.get("CONDOR_CONFIG")) or os.path.exists("/etc/condor/condor_config")

    # The registry checks for these, and none can be reached until there is a constructor.
    other_hosts = look = job_marks = health = pause = resume = cancel = close = __init__

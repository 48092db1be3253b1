"""The plugin for Torque. It only joins up the parts."""

import os

from pbsreset.plugin import Refused, Session


class Torque:
    def __init__(self, session: Session) -> None:
        raise Refused("the Torque plugin cannot reset anything yet")

    @staticmethod
    def detect() -> bool:
        return os.path.exists("/var/spool/torque/server_name")

    other_hosts = look = job_marks = health = pause = resume = cancel = close = detect

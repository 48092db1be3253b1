"""The machine's own slurmdbd. It may serve other clusters, so it is started but never stopped."""

import os
from typing import Dict, List, Optional

from pbsreset.schedulers.slurm.onhost.conf import Conf
from pbsreset.schedulers.slurm.onhost.layout import SlurmLayout, program
from pbsreset.toolkit.onhost.layout import Daemon, Layout
from pbsreset.toolkit.onhost.processes import Process

NAME = "slurmdbd"


class SlurmdbdLayout(Layout):
    process_names = (NAME,)

    def __init__(self, slurm: SlurmLayout, sbin: str) -> None:
        """Raises OSError if there is no slurmdbd.conf beside slurm.conf."""
        self._slurm, self.environment = slurm, slurm.environment
        conf = Conf(slurm.path_of("slurmdbd.conf"))
        self._daemon = Daemon(
            [program(sbin, NAME)],
            log=conf["LogFile"],
            pid_file=conf["PidFile"] or "/var/run/slurmdbd.pid",
            changes_user=True,
        )

    def daemon(self, name: str) -> Daemon:
        return self._daemon

    def expected(self, everyone: Dict[int, Process]) -> List[str]:
        return [NAME] if os.path.exists(self._daemon.command[0]) else []

    def identify(self, process: Process) -> Optional[str]:
        return NAME if self._slurm.uses_our_file(process, self._daemon.pid_file) else None

    def unreadable_name(self, process: Process) -> Optional[str]:
        return NAME

    def is_chosen_by(self, environment: Dict[str, str]) -> bool:
        return self._slurm.is_chosen_by(environment)

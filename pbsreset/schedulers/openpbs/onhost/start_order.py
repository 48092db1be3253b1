"""Starts the MoM beside the server, so that its node is free as soon as the server answers.

A MoM wastes its first greeting, and sends another every two seconds. A server at its stock speed
needs a little longer than that, and would get only the third. So the MoM is suspended until the
server answers, and then greets it at once.
"""

import signal
import threading
from contextlib import suppress
from typing import Sequence

from pbsreset.schedulers.openpbs.onhost.layout import PbsLayout
from pbsreset.toolkit.onhost import daemon_control, processes, procfs, short_pauses
from pbsreset.toolkit.onhost.census import Census, lock_holder
from pbsreset.toolkit.onhost.daemon_control import Revival

# By then the MoM is about to send its second greeting.
_HOLD_WITHIN_SECONDS = 1.7


def mom_starts_early(layout: PbsLayout) -> bool:
    """Whether the MoM is dead, and should be started before the server answers.

    Not with short pauses: its first greeting then counts, so the server should be up by then.
    """
    is_quick = short_pauses.will_have(layout.short_pauses, layout.startups.get("pbs_mom"))
    return not is_quick and Census(layout).is_dead("pbs_mom")


def start_and_hold_mom(layout: PbsLayout, seconds: float, others: Sequence[str]) -> Revival:
    """Also start these other daemons. The caller must send the MoM SIGCONT."""
    # The server's command returns only once it has its datastore, hence the thread.
    holder = threading.Thread(target=_hold_when_idle, args=[layout.daemon("pbs_mom").pid_file])
    holder.start()
    try:
        return daemon_control.revive(layout, seconds, ["pbs_mom", *others])
    finally:
        holder.join()


def _hold_when_idle(lock_file: str) -> None:
    def is_idle() -> bool:
        """It starts its second thread just before its main loop."""
        status = procfs.status(lock_holder(lock_file) or 0)
        return status.get("Threads", ["1"]) != ["1"] and status["State"][0] == "S"

    with suppress(TimeoutError):
        processes.wait_for(is_idle, _HOLD_WITHIN_SECONDS, lambda: "pbs_mom")
        mom = processes.read(lock_holder(lock_file) or 0)
        if mom:
            processes.send(mom, signal.SIGSTOP)

"""Jobs that resist being ended."""

import time

from pbsreset.testing.contract.lab import LIFETIME_SECONDS, wait_until

# Each starts SLEEP in a way that some obvious method of killing a job would miss.
IN_THE_SESSION = {
    "ignores-sigterm": "(trap '' TERM HUP INT; exec SLEEP) &",
    "own-process-group": f"timeout {LIFETIME_SECONDS} SLEEP &",
    "stopped": 'sh -c "kill -STOP \\$\\$; exec SLEEP" &',
    "orphan-without-environment": "(env -i SLEEP &)",
}
ESCAPING = {
    "new-session": "setsid SLEEP &",
    "double-fork": "(setsid SLEEP &)",
    "new-session-without-environment": "setsid env -i SLEEP &",
}
_MOST_HOPS = 50_000


def start_resisting_jobs(lab):
    tricks = IN_THE_SESSION | (ESCAPING if "escapees" in lab.features else {})
    lab.set_kill_delay(1)
    ids = []
    for name, trick in tricks.items():
        text = trick.replace("SLEEP", lab.sleeper(f"job/{name}"))
        ids += lab.submit(f"{text}\nexec {lab.sleep}")
    ids += lab.submit(f"trap '' TERM\nexec {lab.sleeper('job/deaf')}")
    for name in [*tricks, "deaf"]:
        wait_until(lambda name=name: lab.processes(f"job/{name}"), f"job {name} to start")
    lab.wait_for_state(ids, "running")
    return ids


class Hopper:
    """A job in which one process at a time forks and exits, too quickly for a scan to see it."""

    def __init__(self, lab):
        self._trail = lab.scratch / "hops"
        hop = lab.script(
            f'printf . >> {self._trail} && [ "$1" -gt 1 ] && {{ sh "$0" $(($1 - 1)) & }}'
        )
        escape = "setsid" if "escapees" in lab.features else ""
        lab.start(f"{escape} sh {hop} {_MOST_HOPS}\nexec {lab.sleep}")
        wait_until(lambda: self._trail.exists() and self._hops() > 10, "the hopper to start")

    def _hops(self):
        return self._trail.stat().st_size

    def assert_killed(self):
        hops = self._hops()
        time.sleep(0.2)
        assert hops == self._hops() < _MOST_HOPS

"""Attributes that repeat another one, and are recorded only while they contradict it.

The server's `scheduling` repeats the default scheduler's, and a scheduler's `throughput_mode` its
`job_run_wait`. Setting either of a pair sets both. Unsetting does not, and at the server's next
start the stale one wins.
"""

from collections.abc import Mapping

from pbsreset.plugin import Configuration

THROUGHPUT, RUN_WAIT = "throughput_mode", "job_run_wait"
_THROUGHPUT_FOR = {"runjob_hook": "True", "execjob_hook": "False"}


def is_mirror(section: str, key: str) -> bool:
    return key == THROUGHPUT or (section, key) == ("server", "scheduling")


def without_agreeing(found: Configuration) -> Configuration:
    def agrees(values: Mapping[str, str], key: str) -> bool:
        if key == THROUGHPUT:
            return values[key] == _THROUGHPUT_FOR.get(values.get(RUN_WAIT, ""), values[key])
        return values[key] == found.get("sched default", values).get(key)

    return {
        section: {
            key: value
            for key, value in values.items()
            if not (is_mirror(section, key) and agrees(values, key))
        }
        for section, values in found.items()
    }

"""Which of its options a restarted daemon gets again."""

import pytest

from pbsreset.toolkit.onhost.layout import Daemon, Layout


class OneDaemon(Layout):
    def daemon(self, name):
        return Daemon(["/sbin/one", "-p"], options="L:lNpt:", one_time_options="Nt")


@pytest.mark.parametrize(
    ("earlier", "again"),
    [
        (["-L", "a log", "-l"], ["-L", "a log", "-l"]),
        (["-Nl", "-tcreate", "-Lx"], ["-l", "-L", "x"]),
        (["-L", "-N", "-p"], ["-L", "-N"]),
        (["-L", ""], ["-L", ""]),
    ],
)
def test_those_for_one_start_and_those_in_the_command_are_left_out(earlier, again):
    assert OneDaemon().options_again("one", earlier) == again


def test_an_unknown_option_is_not_guessed_at():
    with pytest.raises(OSError, match="-Z"):
        OneDaemon().options_again("one", ["-Z", "value"])

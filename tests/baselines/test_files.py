"""What is decided from files alone: usage, reloads, and the lines that describe a difference."""

import struct
from random import Random

import pytest

from pbsreset.baselines import differences
from pbsreset.schedulers.openpbs.configuration import daemons
from pbsreset.schedulers.openpbs.configuration.attributes import differing
from pbsreset.schedulers.openpbs.onhost.config_files import usage_bytes, usage_text

EVERYTHING = {"pbs_comm", "pbs_mom", "pbs_sched", "pbs_server"}


def test_usage_survives_a_round_trip_in_any_order():
    random = Random(1)
    for _ in range(200):
        names = random.sample(["alice", "bob", "a b", "é", "x" * 49], random.randint(0, 5))
        lines = [f"{name} {random.uniform(2, 1e12)!r}\n" for name in names]
        assert usage_text(usage_bytes("".join(lines))) == "".join(sorted(lines))


def test_the_time_of_the_last_decay_is_no_part_of_the_usage():
    def written(when):
        return struct.pack("9sdl", b"PBS_MAG!", 2, when) + struct.pack("50sd", b"alice", 5)

    assert usage_text(written(1_700_000_000)) == usage_text(written(0)) == "alice 5.0\n"


def test_a_cut_or_foreign_usage_file_is_read_as_far_as_it_goes():
    whole = usage_bytes("alice 5.0\nbob 6.0\n")
    assert {usage_text(whole[:size]) for size in range(len(whole))} == {"", "alice 5.0\n"}
    assert usage_text(Random(1).randbytes(500)) == ""


def with_file(name, content):
    return {f"file h {name}": {"content": content, "mode": "0644", "owner": "0:0"}}


@pytest.mark.parametrize(
    ("name", "was", "now", "signalled", "restarted"),
    [
        ("mom_priv/prologue", "a", "b", set(), set()),
        ("sched_priv/holidays", "a", "b", {"pbs_sched"}, set()),
        ("mom_priv/config", "$usecp a b\n", "$usecp  a b\r\n$cputmult 2\n", {"pbs_mom"}, set()),
        ("mom_priv/config", "", "$logevent 0xffff\n", {"pbs_mom"}, set()),
        ("mom_priv/config", "", "$tmpdir /x\n", set(), {"pbs_mom"}),
        ("mom_priv/config", "$clienthost a\n", "$clienthost b\n", set(), {"pbs_mom"}),
        ("mom_priv/config.d/v", "a", "b", set(), {"pbs_mom"}),
        ("pbs_environment", "a", "b", set(), EVERYTHING),
        ("pbs.conf", "a", "b", set(), EVERYTHING),
    ],
)
def test_only_the_daemons_that_read_a_file_are_disturbed(name, was, now, signalled, restarted):
    folders = {"pbs_sched": "sched_priv"}
    plan = daemons.plan(with_file(name, was), with_file(name, now), "h", [], folders)
    assert (plan.signal, plan.stop, list(plan.files)) == (signalled, restarted, [name])


def test_a_changed_file_is_one_short_printable_line():
    now = "kept\n\x1b[2J\udcff\n" + "".join(f"{number:x>200}\n" for number in range(100))
    (difference,) = differences.between(
        with_file("pbs.conf", "kept\ngone\n"), with_file("pbs.conf", now), differing
    )
    line = str(difference)
    assert line.startswith("pbs.conf on h: added '\\x1b[2J\\udcff', 'xxx")
    assert line.endswith("and 98 more; removed 'gone'")
    assert line.isprintable() and len(line) < 250

"""slurm.conf, scontrol's output and the saved state, with no Slurm installed."""

import os
import pwd
import struct

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pbsreset.schedulers.slurm import runtime
from pbsreset.schedulers.slurm.inventory import exit_status
from pbsreset.schedulers.slurm.onhost import state
from pbsreset.schedulers.slurm.onhost.conf import Conf, Node, expand
from pbsreset.schedulers.slurm.onhost.layout import SlurmLayout
from pbsreset.testing.contract.lab import wait_until

CLEAN = "SlurmctldHost=head(10.0.0.1)\nStateSaveLocation=/s\nNodeName=n[1-2] NodeHostname=h[1-2]\n"
AS_TYPED = {
    "crlf": CLEAN.replace("\n", "\r\n"),
    "bom": "\ufeff" + CLEAN,
    "case": CLEAN.lower(),
    "comments": "#SlurmctldHost=old\n\n" + CLEAN.replace("\n", " # NodeName=x\n"),
    "quotes": CLEAN.replace("=/s", ' = "/s"'),
    "continued": CLEAN.replace("] ", "] \\\n   "),
    "overridden": "StateSaveLocation=/old\n" + CLEAN,
    "future": CLEAN + "NodeName=DEFAULT State=FUTURE\nNodeName=later[1-9]\n",
}
SEEDED = settings(derandomize=True, max_examples=60, deadline=None, database=None)


def conf_of(folder, text):
    (folder / "slurm.conf").write_bytes(text.encode())
    return Conf(str(folder / "slurm.conf"))


@pytest.mark.parametrize("text", AS_TYPED.values(), ids=AS_TYPED)
def test_a_file_as_people_type_it(tmp_path, text):
    conf = conf_of(tmp_path, text)
    assert (conf.controllers, conf["StateSaveLocation"]) == (["head(10.0.0.1)"], "/s")
    assert conf.nodes() == [Node("n1", "h1", "h1"), Node("n2", "h2", "h2")]


def test_includes_are_followed_once_each(tmp_path):
    (tmp_path / "plug.d").mkdir()
    (tmp_path / "plug.d/a.conf").touch()
    (tmp_path / "plugstack.conf").write_text("include plug.d/*.conf\n")
    (tmp_path / "lab.nodes").write_text("NodeName=n\nInclude slurm.conf\nSlurmctldHost=spare\n")

    conf = conf_of(tmp_path, "ClusterName=Lab\nSlurmctldHost=head\nINCLUDE %c.nodes\n")

    assert (conf.controllers, conf.nodes()) == (["head", "spare"], [Node("n", "n", "n")])
    assert {f"{tmp_path}/lab.nodes", f"{tmp_path}/plug.d/a.conf"} <= set(conf.all_files())


@SEEDED
@given(st.dictionaries(st.sampled_from(["a", "b-c"]), st.sets(st.integers(0, 30), min_size=1)))
def test_a_host_list_is_expanded_to_the_names_that_were_folded(numbers):
    def folded(taken):
        firsts = sorted(number for number in taken if number - 1 not in taken)
        lasts = sorted(number for number in taken if number + 1 not in taken)
        return ",".join(f"{a:02}" if a == b else f"{a:02}-{b:02}" for a, b in zip(firsts, lasts))

    text = ",".join(f"{stem}[{folded(taken)}]" for stem, taken in numbers.items())
    assert expand(text) == [f"{stem}{one:02}" for stem in numbers for one in sorted(numbers[stem])]


def test_host_lists_keep_their_order_and_have_a_limit():
    assert expand("z,r[2,1]n[9-10]") == ["z", "r2n9", "r2n10", "r1n9", "r1n10"]
    with pytest.raises(OSError, match="more than 200,000"):
        expand("a[1-999]b[1-999999999999]")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("NodeName=n[1-999999999]", "more than 200,000 nodes"),
        ("NodeName=n[1-150000]\n" * 1000, "more than 200,000 nodes"),
        ("NodeName=n NodeAddr=a[1-999]b[1-999]", "more than 200,000 nodes"),
        (f"NodeName={'n' * 100_000}[1-100000]", "over 255 characters"),
        ("Include 0", "nested 50 deep"),
    ],
    ids=["range", "lines", "addresses", "name", "includes"],
)
def test_a_file_past_a_limit_is_refused_as_it_is_read(tmp_path, text, cause):
    for number in range(60):
        (tmp_path / str(number)).write_text(f"Include {number + 1}\n")
    with pytest.raises(OSError, match=cause):
        conf_of(tmp_path, text)


@pytest.mark.parametrize("filler", ["a", "[", " ", "\\", 'a="'])
def test_a_line_of_a_million_characters_hides_no_setting(tmp_path, filler):
    conf = conf_of(tmp_path, f"NodeName=n {filler * 1_000_000}x\nClusterName=lab\n")
    assert (conf["ClusterName"], conf.nodes()) == ("lab", [Node("n", "n", "n")])


@SEEDED
@given(st.text("ab =[]@,", min_size=1), st.text("ab =,", min_size=1))
def test_a_nodes_texts_are_not_taken_for_its_fields(reason, comment):
    reason, comment = f"State=DOWN {reason}", f"Weight=9 {comment}"
    text = (
        f"NodeName=n CoresPerSocket=1\n   State=IDLE+DRAIN Weight=1\n"
        f"   Reason={reason} [root@2024-01-01T00:00:00]\n   Comment={comment}\n\n"
        "NodeName=m\n   State=IDLE\n\n"
    )
    found = runtime.parse_nodes(text)
    values = [found["n"][key] for key in ("State", "Weight", "Reason", "Comment")]
    assert (values, list(found)) == (["IDLE+DRAIN", "1", reason, comment], ["n", "m"])


@pytest.mark.parametrize(("text", "status"), [("10752", 42), ("9", -9), ("42:0", 42), ("0:9", -9)])
def test_both_forms_of_an_exit_status(text, status):
    assert exit_status(text) == status


@pytest.fixture
def layout(tmp_path):
    me = pwd.getpwuid(os.geteuid()).pw_name
    folders = f"StateSaveLocation={tmp_path}\nSlurmdSpoolDir={tmp_path}\n"
    conf = conf_of(tmp_path, f"SlurmUser={me}\nSlurmdUser={me}\n{folders}")
    return SlurmLayout(conf.path, False, "/nowhere", True, ["n"])


@pytest.mark.parametrize("jobs", [1, 200])
def test_a_wipe_takes_only_slurms_files_out_of_a_shared_folder(tmp_path, layout, jobs):
    slurms = ["job_state", "node_state.old", "cred_state", "n_7.4294967291", "n_7.0.1"]
    others = ["mail", "dbd.messages", "jwt_hs256.key", "app_1.2.tar", "job00001.txt", "my_state"]
    for name in [*slurms, *others]:
        (tmp_path / name).touch()
    for job in range(1, jobs + 1):
        for name in (f"hash.{job % 10}/job.{job}", f"job{job:05}"):
            (tmp_path / name).mkdir(parents=True)

    state.clear(layout)

    left = [name for name in os.listdir(tmp_path) if not name.startswith(".")]
    assert sorted(left) == sorted([*others, "slurm.conf"])
    wait_until(lambda: len(os.listdir(tmp_path)) == len(left), "the trash to be deleted")


@pytest.mark.parametrize(("protocol", "backfill"), [(36 << 8, b""), (42 << 8, b"12345678")])
def test_forgetting_jobs_keeps_the_header_and_the_higher_number(
    tmp_path, layout, protocol, backfill
):
    def head(number):
        return b"\0\0\0\x11PROTOCOL_VERSION\0" + struct.pack(">HQI", protocol, 5, number) + backfill

    (tmp_path / "job_state").write_bytes(head(7) + b"a job's record")
    assert state.can_forget_jobs(layout)

    state.forget_jobs(layout, 9)

    assert (tmp_path / "job_state").read_bytes() == head(9)
    (tmp_path / "job_state").write_bytes(b"some other form, of about the same length as that")
    assert not state.can_forget_jobs(layout)


def test_the_numbers_of_jobs_that_were_never_saved_are_not_used_again(tmp_path, layout):
    def saved(number):
        return b"\0\0\0\x11PROTOCOL_VERSION\0" + struct.pack(">HQI", 42 << 8, 5, number) + b"jobs"

    (tmp_path / "job_state").write_bytes(saved(2))
    (tmp_path / "hash.3/job.13").mkdir(parents=True)

    for on_hosts, following in [(["7"], 14), (["20"], 21), ([], 21)]:
        state.skip_lost_numbers(layout, on_hosts)
        assert (tmp_path / "job_state").read_bytes() == saved(following)

"""What a dead slurmctld's files say of its nodes."""

import os
import random
import struct

import pytest

from pbsreset.schedulers.slurm.onhost import ages, registration

_STATES = {
    "IDLE": 2,
    "FUTURE": 6,
    "IDLE+CLOUD+POWERED_DOWN": 2 | 1 << 7 | 1 << 12,
    "ALLOCATED+CLOUD": 3 | 1 << 7,
    "DOWN+NOT_RESPONDING+DYNAMIC_NORM": 1 | 1 << 11 | 1 << 26,
}


def packed(*texts):
    ended = [b"" if text is None else text.encode() + b"\0" for text in texts]
    return b"".join(struct.pack(">I", len(text)) + text for text in ended)


def head(release):
    return packed("PROTOCOL_VERSION") + struct.pack(">HQ", release << 8, 1_700_000_000)


@pytest.mark.parametrize("seed", range(40))
def test_every_saved_node_is_read_whatever_its_other_texts_are(tmp_path, seed):
    chance, nodes = random.Random(seed), {}
    release, others, token = chance.choice([(38, 7, 0), (40, 9, 0), (42, 9, 1), (45, 9, 1)])
    content, words = head(release), [None, "", "gpu", "gpu:2", "two words", "10.0.0.9", "x" * 300]
    for name in (f"node-{number}" for number in range(chance.randrange(6))):
        address = chance.choice([name, "10.0.0.1", "fe80::1", "far.example.org"])
        state = chance.choice(list(_STATES))
        nodes[name] = {"State": state, "NodeAddr": address, "NodeHostName": "host"}
        content += packed(*chance.choices(words, k=token), address, name, "host")
        content += packed(*chance.choices(words, k=others))
        content += struct.pack(">IIIHH", 0xFFFFFFFE, _STATES[state], 0, 8, 1) + bytes(40)
    (tmp_path / "node_state").write_bytes(content)

    assert registration.saved(str(tmp_path)) == nodes


@pytest.mark.parametrize("content", [None, b"", b"damaged\n", head(38) + packed("a", "b", "c")])
def test_a_file_that_cannot_be_read_is_not_one_without_nodes(tmp_path, content):
    if content is not None:
        (tmp_path / "node_state").write_bytes(content)

    assert registration.saved(str(tmp_path)) is None


def test_the_log_names_the_nodes_that_were_used_since_a_moment(tmp_path):
    log = tmp_path / "log"
    log.write_text(
        "[2024-05-01T09:00:00.1] sched: Allocate JobId=1 NodeList=old #CPUs=1 Partition=p\n"
        "[2024-05-01T10:00:00.1] sched: Allocate JobId=2_1(3) NodeList=a[1-2] #CPUs=2 Partition=p\n"
        "[2024-05-01T10:00:01.1] sched/backfill: _start_job: Started JobId=4 in p on b\n"
        "[2024-05-01T10:00:02.1] sched: _slurm_rpc_allocate_resources JobId=5 NodeList=(null)\n"
        "[2024-05-01T10:00:03.1] Node c now responding\n"
        "the rest of a message\n"
    )
    os.utime(log, (5003, 5003))

    assert ages.nodes_used_since(str(log), 5000) == {"a1", "a2", "b", "c"}
    assert ages.nodes_used_since(str(tmp_path / "none"), 0) == set()

"""Baseline files for Torque, with no Torque installed."""

import os
from types import SimpleNamespace

import pytest

from pbsreset.baselines import syntax
from pbsreset.baselines.placeholders import Placeholders
from pbsreset.baselines.translation import Translation
from pbsreset.plugin import Refused
from pbsreset.schedulers.torque.configuration import TorqueConfigurator, portability
from pbsreset.schedulers.torque.onhost.layout import TorqueLayout


def record(content):
    return {"mode": "0644", "owner": f"{os.geteuid()}:{os.getegid()}", "content": content}


PRESENT = {
    "server": {"scheduling": "True", "of_another_release": "1"},
    "node head": {"np": "8", "mom_service_port": "2", "mom_manager_port": "3"},
    "file head server_name": record("head:1\n"),
    "file head pbs_environment": record("PATH=/site\n"),
    "file head mom_priv/epilogue": record("#!/bin/sh\n"),
    "file far pbs_environment": record("LANG=C\n"),
    "file far mom_priv/config": record("$logevent 1\n$pbsserver head\n"),
}


@pytest.fixture
def translation(tmp_path):
    (tmp_path / "sched_priv").mkdir()
    (tmp_path / "pbs_sched").write_bytes(b"\x7fELF\0libtorque.so")
    rules = portability(TorqueLayout(str(tmp_path), str(tmp_path), []), "head", PRESENT)
    return Translation(rules, Placeholders({"host": "head", "host2": "far"}, {}, {}), PRESENT)


@pytest.fixture
def imported(translation):
    def configuration(text):
        _, *sections = syntax.parse(f"format = 1\n{text}\n".encode())
        return translation.to_configuration(sections, ["head", "far"])

    return configuration


@pytest.mark.parametrize("more", ["", "[file {{host}} server_name]\nabsent"])
def test_what_torque_needs_stays_when_a_file_does_not_give_it(imported, more):
    wanted = imported("[file far mom_priv/prologue]\n" + more)

    for name in ("head server_name", "head pbs_environment", "far pbs_environment"):
        assert wanted[f"file {name}"] == PRESENT[f"file {name}"]
    assert wanted["file far mom_priv/config"]["content"] == "$pbsserver head\n"
    assert "by_queue" in wanted["file head sched_priv/sched_config"]["content"]
    assert wanted["server"]["scheduling"] == "True"
    assert wanted["node head"] == PRESENT["node head"] | {"np": "1"}
    assert "file head mom_priv/epilogue" not in wanted


def test_an_export_comes_back_as_it_was(translation, imported):
    saved = imported("[server]\nunset tcp_timeout\nof_another_release = 1") | {
        name: one for name, one in PRESENT.items() if name != "server"
    }

    text = syntax.render(translation.to_sections(saved))

    assert "PATH=/site" in text and imported(text) == saved


@pytest.mark.parametrize(
    ("typed", "key", "value"),
    [
        ("Started = t", "started", "True"),
        ("priority = +07", "Priority", "7"),
        ("queue_type = exec", "queue_type", "Execution"),
        ("resources_max.walltime = 1:00:00", "resources_max.walltime", "01:00:00"),
        ("resources_max.cput = 2:0:0:90", "resources_max.cput", "48:01:30"),
        ("resources_max.MEM = 4G", "resources_max.mem", "4gb"),
        ("acl_users = bob, alice", "acl_users", "bob,alice"),
    ],
)
def test_ordinary_spellings_become_the_servers(imported, typed, key, value):
    assert imported(f"[queue q]\n{typed}")["queue q"] == {key: value}


@pytest.mark.parametrize(
    ("text", "line", "said"),
    [
        ("[server]\nkeep_complete = 1", 3, "did you mean keep_completed"),
        ("[server]\nscheduling = on", 3, "True or False"),
        ("[server]\ntotal_jobs = 1", 3, "no attribute total_jobs"),
        ("[server]\nresources_max.waltime = 1", 3, "did you mean walltime"),
        ("[server]\nresources_max = 1", 3, "resources_max.RESOURCE"),
        ("[server]\nmanagers = bob", 3, "USER@HOST"),
        ('[server]\ncomment = ""', 3, "needs a value"),
        ("[server]\nunset node_check_rate", 3, "always has a value"),
        ("[server]\ndefault_queue = btach\n[queue batch]", 3, "did you mean batch"),
        ("[server]\nabsent", 2, "cannot be removed"),
        ("[server head]", 2, "with no name"),
        ("[queue a_name_that_is_too_long]", 2, "15 characters"),
        ("[queue q]\nenabled = true", 2, "needs queue_type"),
        ("[queue q]\nqueue_type = route\nkill_delay = 1", 4, "queue_type = Execution"),
        ("[node {{host}}]\nnp = 0", 3, "from 1"),
        ("[node {{host}}]\nproperties = a b", 3, "blank"),
        ("[node]", 2, "no host"),
        ("[file {{host}} mom_prv/config]", 2, "did you mean mom_priv/config"),
        ("[file {{host}} server_priv/nodes]", 2, "does not record"),
        ("[file {{host}} mom_priv]", 2, "does not record"),
        ("[file {{host}} torque.cfg]\nunset mode", 3, "always has a value"),
    ],
)
def test_a_mistake_is_named_by_its_line(imported, text, line, said):
    with pytest.raises(syntax.BadLine, match=rf"line {line}\b.*{said}"):
        imported(text)


def test_a_baseline_that_was_stored_unchecked_does_no_harm(tmp_path):
    layout = TorqueLayout(str(tmp_path), str(tmp_path), [])
    for name in ("server_name", "pbs_environment", "torque.cfg"):
        (tmp_path / name).touch()

    def each(function, arguments):
        return {host: function(layout, *given) for host, given in arguments.items()}

    configurator = TorqueConfigurator(SimpleNamespace(context=None, each=each))
    stored = {"file head mom_priv/prologue": record("") | {"unread": "another user's link"}}

    configurator.write_files(stored)

    assert {file.name for file in tmp_path.iterdir()} == {"server_name", "pbs_environment"}
    with pytest.raises(Refused, match="import its file again"):
        configurator.drift(stored)


def test_the_server_keeps_its_name_and_the_moms_their_server(imported):
    mom = "[file far mom_priv/config]\ncontent = $clienthost other"

    wanted = imported(f"[server]\nserver_name = other\n{mom}")

    assert "server_name" not in wanted["server"]
    assert wanted["file far mom_priv/config"]["content"] == "$pbsserver head\n"

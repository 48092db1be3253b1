"""Export and import, on an installation."""

import re
from pathlib import Path
from random import Random

import pytest

import pbsreset
from pbsreset.errors import Refused
from pbsreset.standin.installation import StandIn
from pbsreset.testing.contract.lab import wait_until
from tests.baselines import changes

MANUAL = Path(__file__).parents[2] / "docs/baseline-files.md"
SETTINGS = [
    "create resource licences type=long",
    "create queue short queue_type=execution,enabled=true,resources_max.licences=4",
    "set server comment='a # b'",
    "set server default_queue=short",
    "delete queue workq",
    "create hook check event=queuejob",
]


def run_import(site, text, name="saved"):
    file = site.lab.scratch / "typed.baseline"
    file.write_text(text)
    return pbsreset.import_baseline(name, file, scheduler="openpbs")


def exported(site):
    site.qmgr(*SETTINGS)
    site.hook_text("check", "python", "import pbs \n\npbs.event().accept()")
    site.append("sched_priv/sched_config", "strict_ordering: True ALL\n")
    site.append("mom_priv/prologue", f"#!/bin/sh\nls {site.home}/spool\n", 0o755)
    site.save("original")
    file = site.lab.scratch / "site.baseline"
    assert site.lab.pbsreset("baseline", "export", "original", str(file)).code == 0
    return file


def test_an_export_leads_back_from_any_state_and_its_import_changes_nothing(site):
    file, expected = exported(site), site.shown()
    text = file.read_text()
    assert str(site.home) not in text and site.lab.node not in text.split()
    assert text.count("\n") < (50 if site.lab.real else 130)
    site.qmgr("set server log_events=2047", "delete hook check", "delete hook pbs_cgroups")
    wait_until(lambda: not [*site.home.glob("*_priv/hooks/pbs_cgroups.*")], "its files to go")
    site.append("sched_priv/holidays", "* changed\n")
    (job,) = site.lab.submit(state="held")
    before = site.shown(), site.lab.daemon_pids()
    assert site.lab.pbsreset("baseline", "import", "saved", str(file)).out == (
        "imported baseline saved\n"
    )
    assert (site.shown(), site.lab.daemon_pids()) == before
    assert [one.id for one in site.lab.jobs()] == [job]
    site.reset()
    assert site.diff("original") == []
    assert site.shown()["qmgr"] == expected["qmgr"]


def test_a_hooks_script_may_be_given_by_its_path(site):
    script = "import pbs\r\n# {{host}}\npbs.event().accept()"
    (site.lab.scratch / "my hooks").mkdir()
    (site.lab.scratch / "my hooks/check.py").write_bytes(script.encode())
    typed = (
        exported(site).read_text() + "[hook git]\nevent = queuejob\nscript = my hooks/check.py\n"
    )

    with pytest.raises(Refused, match=r"line \d+: there is no file my hooks/chek\.py"):
        run_import(site, typed.replace("check.py", "chek.py"))
    run_import(site, typed)
    site.reset()

    assert (site.home / "server_priv/hooks/git.PY").read_bytes() == script.encode()


@pytest.mark.real("openpbs")
def test_a_hook_that_was_given_by_its_path_runs(site):
    (site.lab.scratch / "check.py").write_text("import pbs\npbs.event().reject('not today')\n")
    run_import(site, "format = 1\n[hook git]\nevent = queuejob\nscript = check.py\n")
    site.reset()
    refusal = site.lab.pbs("qsub", "-f", "--", "/bin/true", user=site.lab.user, check=False)
    assert refusal.code and "not today" in refusal.err


def test_an_import_keeps_the_order_of_the_queues(site):
    site.qmgr("create queue first queue_type=e", "unset server default_queue", "delete queue workq")
    site.qmgr("create queue workq queue_type=e,enabled=t,started=t")
    site.save("original")
    file = site.lab.scratch / "site.baseline"
    site.lab.pbsreset("baseline", "export", "original", str(file))
    run_import(site, file.read_text())
    assert site.diff() == []


def test_an_export_holds_the_order_of_the_queues(site):
    site.qmgr("create queue one queue_type=e", "create queue two queue_type=e")
    site.save("original")
    file = site.lab.scratch / "site.baseline"
    site.lab.pbsreset("baseline", "export", "original", str(file))
    site.qmgr("delete queue one", "create queue one queue_type=e")

    run_import(site, file.read_text())
    site.reset()

    assert site.diff("original") == []


def test_a_dash_is_not_taken_for_a_files_name(site):
    site.save("original")
    outcome = site.lab.pbsreset("baseline", "export", "original", "-")
    assert outcome.code == 2 and not (site.lab.scratch / "-").exists()


@pytest.mark.parametrize("name", ["site.txt", "pbs.baseline"])
def test_a_file_given_in_place_of_a_name_gets_advice_for_files(site, name):
    assert "or import it" in site.lab.pbsreset("--baseline", name).err


@pytest.mark.standin
def test_an_export_suits_another_home_that_was_never_wiped(site, monkeypatch):
    file = exported(site)
    with StandIn() as other, monkeypatch.context() as patch:
        for name, value in other.environment.items():
            patch.setenv(name, value)
        patch.delenv("PBSRESET_STATE_DIR")
        conf = other.conf.read_text()
        pbsreset.import_baseline("git", file, scheduler="openpbs")
        pbsreset.reset(baseline="git", scheduler="openpbs")
        assert "resources_max.licences = 4" in other.run("qmgr", "-c", "print server").stdout
        assert f"ls {other.home}/spool" in (other.home / "mom_priv/prologue").read_text()
        assert other.conf.read_text() == conf


@pytest.mark.real("openpbs")
def test_the_example_in_the_manual_works(site):
    run_import(site, re.search(r"```ini\n(.*?)```", MANUAL.read_text(), re.DOTALL)[1])
    site.reset()
    assert "default_queue = short" in site.lab.qmgr("print server")
    assert "resources_available.ncpus = 16" in site.node()
    assert "eoe, licences" in (site.home / "sched_priv/sched_config").read_text()


@pytest.mark.real("openpbs")
@pytest.mark.parametrize(
    "lines",
    [
        "[file {{host}} mom_priv/config]\ncontent =\n+ $nosuch word",
        "[file {{host}} mom_priv/config]\ncontent =\n+ $logevent much",
    ],
)
def test_files_that_a_daemon_cannot_run_with_are_taken_back(site, lines):
    config = site.home / "mom_priv/config"
    before = config.read_text(), site.lab.daemon_pids().keys()
    server = site.lab.daemon_pids()["pbs_server"]
    file = site.lab.scratch / "site.baseline"
    site.save("original")
    site.lab.pbsreset("baseline", "export", "original", str(file))
    run_import(site, f"{file.read_text()}\n{lines}\n")
    with pytest.raises(pbsreset.ResetFailed, match="earlier files again"):
        site.reset()
    assert (config.read_text(), site.lab.daemon_pids().keys()) == before
    assert site.lab.daemon_pids()["pbs_server"] == server
    site.lab.reset("--canary")


@pytest.mark.real("openpbs")
def test_going_back_from_a_bad_pbs_conf_keeps_the_nodes_comments(site):
    site.qmgr(f"set node {site.lab.node} comment=kept")
    # The change to pbs.conf restarts the server, and the MoM then refuses to start.
    lines = "[file {{host}} pbs.conf]\ncontent =\n| PBS_LOCALLOG=1\n"
    lines += "[file {{host}} mom_priv/config]\ncontent =\n+ $nosuch word\n"
    run_import(site, "format = 1\n[node {{host}}]\ncomment = kept\n" + lines)
    with pytest.raises(pbsreset.ResetFailed, match="earlier files again"):
        site.reset()
    assert "comment = kept" in site.node()


@pytest.mark.real("openpbs")
def test_an_enabled_route_queue_that_has_lost_its_destinations_comes_back(site):
    site.qmgr("create queue r queue_type=route,route_destinations=workq")
    site.qmgr("set queue r enabled=True", "unset queue r route_destinations")
    file, expected = exported(site), site.shown()
    site.qmgr("delete queue r")
    pbsreset.import_baseline("saved", file, scheduler="openpbs")
    site.reset()
    assert site.shown()["qmgr"] == expected["qmgr"]


def test_an_import_cannot_remove_what_no_daemon_starts_without(site):
    with pytest.raises(Refused, match=r"line 2: .*cannot be removed"):
        run_import(site, "format = 1\n[file {{host}} pbs_environment]\nabsent\n")


TYPED = """format = 1
[Resource ratio]
type = Float
flag = nh
[server]
Scheduling = f
scheduler_iteration = 77
job_history_enable = true
job_history_duration = 3600
managers = bob@*, alice@*
max_run = [u:bob=2], [u:alice=3]
max_run_res.ncpus = [u:bob=2], [u:alice=3]
[queue gpu]
queue_type = e
priority = 007
resources_max.walltime = 1:00:00
resources_max.mem = 4GB
resources_min.ratio = 0.50
acl_users = bob, alice
[node {{host}}]
resources_available.mem = 1gb
[hook tick]
event = execjob_end, exechost_periodic, queuejob
enabled = False
"""


@pytest.mark.real("openpbs")
def test_values_may_be_typed_as_qmgr_takes_them(site):
    run_import(site, TYPED)
    site.reset()
    shown = site.lab.qmgr("print server")
    for line in ["scheduling = False", "Priority = 7", "walltime = 01:00:00", "mem = 4gb"]:
        assert line in shown


@pytest.mark.real("openpbs")
def test_a_prologue_that_was_typed_without_a_mode_lets_jobs_run(site):
    run_import(site, "format = 1\n[file {{ Host }} mom_priv/prologue]\ncontent =\n| #!/bin/sh\n")
    site.reset()
    assert (site.lab.home / "mom_priv/prologue").read_text() == "#!/bin/sh\n"
    site.lab.assert_runs_a_job()


MISTAKES = {
    "[queue a]\nenabled = True": "line 2: an enabled queue needs queue_type",
    "[server]\nmanagers = root": "line 3: .* write USER@HOST",
    "[node {{hots}}]": "line 2: a node needs a name",
    "[queue workq]\nenabled = maybe": "line 3: enabled cannot be 'maybe'; write True or False",
    "[queue workq]\nresources_max.ncpu = 1": "line 3: .* no resource ncpu; did you mean ncpus",
    "[queue workq]\nresources_max.mem = 1.5gb": "line 3: .* write a whole size",
    "[queue workq]\nabsent": "line 2: the server's default_queue is workq",
    "[server]\ndefault_queue = work": "line 3: .* no such queue; did you mean workq",
    "[server]\nabsent": r"line 2: \[server\] cannot be removed",
    "[hook a]\nevent = queujob": "line 3: .* did you mean queuejob",
    "[hook a]\nenable = true": "line 3: a hook has no attribute enable; did you mean enabled",
    "[file {{host}} mom_priv/confg]": "line 2: .* did you mean mom_priv/config",
    "scheduler = slurm": "line 2: this file is for slurm",
    "#" * (2 << 20): "is over 2 MB",
}
ONLY_PBS_KNOWS = {
    "[server]\nflatuids = True": "line 3: a server has no attribute flatuids; did you mean flatuid",
    "[node {{host}}]\nstarted = True": "line 3: a node has no attribute started",
    "[sched default]\nflatuid = True": "line 3: a sched has no attribute flatuid",
}


def test_a_mistake_is_named_and_the_earlier_baseline_stays(site):
    site.save()
    for text, message in (MISTAKES | (ONLY_PBS_KNOWS if site.lab.real else {})).items():
        with pytest.raises(Refused, match=message):
            run_import(site, f"format = 1\n{text}\n")
    assert site.diff() == []


@pytest.mark.standin
def test_a_baseline_without_its_copy_serves_the_live_route(site):
    site.save(copy=True)
    next(site.state.glob("baselines/*.copy")).unlink()
    site.qmgr("set server comment=changed")
    site.reset("auto")
    assert "changed" not in site.lab.qmgr("print server")


@pytest.mark.long
@pytest.mark.real("openpbs")
@pytest.mark.parametrize("seed", range(1, 9))
def test_a_random_configuration_comes_back_through_a_file(site, seed):
    """The stand-in accepts configurations that PBS cannot have, and that an import refuses."""
    chance, file = Random(seed), site.lab.scratch / "random.baseline"
    changes.make(site, chance, 20)
    site.save("original")
    changes.make(site, chance, 10)
    pbsreset.export_baseline("original", file, scheduler="openpbs")
    print(file.read_text())
    changes.make(site, chance, 10)
    pbsreset.import_baseline("saved", file, scheduler="openpbs")
    site.reset()
    assert site.diff("original") == []

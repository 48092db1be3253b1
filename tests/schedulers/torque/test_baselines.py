"""Whatever a test changes on Torque is undone, by a live route and by a cold one."""

import pytest

pytestmark = pytest.mark.real("torque")
ROUTES = pytest.mark.parametrize("strategy", ["fast-kill", "restore"])


@pytest.fixture(autouse=True)
def _back_to_the_first_state(lab):
    lab.environment["PBSRESET_STATE_DIR"] = str(lab.scratch / "state")
    lab.reset("baseline", "save", "first")
    yield
    lab.reset("--baseline", "first")


def shown(lab):
    node = [line for line in lab.torque("pbsnodes").out.splitlines() if "status = " not in line]
    names = ("mom_priv/prologue", "sched_priv/sched_config", "torque.cfg")
    texts = [(lab.home / name).exists() and (lab.home / name).read_text() for name in names]
    return lab.configuration(), node, texts


def change_everything(lab):
    for directive in [
        "set server managers = bob@*",
        "set server managers += alice@*",
        "unset server tcp_timeout",
        "set server scheduler_iteration = 5",
        "set server resources_max.walltime = 10:00:00",
        "create queue onward queue_type = Route, route_destinations = batch, enabled = True",
        "set queue onward acl_users = alice",
        "create queue nowhere queue_type = Route, route_destinations = batch, enabled = True",
        "unset queue nowhere route_destinations",
        "set server default_queue = onward",
        "delete queue parked",
        "create queue parked queue_type = Route",
        "set queue batch resources_max.mem = 1gb",
        "unset queue batch resources_default.walltime",
        f"set node {lab.node} np = 3",
        f"set node {lab.node} properties = fast",
        f"set node {lab.node} gpus = 2",
        f"set node {lab.node} note = 'it is $odd'",
    ]:
        lab.qmgr(directive)
    for name, line in [
        ("mom_priv/prologue", "#!/bin/sh"),
        ("mom_priv/config", "$logevent 255"),
        ("sched_priv/sched_config", "strict_fifo: true all"),
        ("torque.cfg", "QSUBSLEEP 0"),
    ]:
        with (lab.home / name).open("a") as file:
            file.write(line + "\n")
    (lab.home / "mom_priv/prologue").chmod(0o500)


@ROUTES
def test_changes_of_every_kind_are_undone_and_made_again(lab, strategy):
    plain = shown(lab)
    change_everything(lab)
    changed = shown(lab)
    lab.reset("baseline", "save", "changed")

    lab.reset("--strategy", strategy, "--baseline", "first")
    assert shown(lab) == plain
    lab.assert_runs_a_job()

    lab.reset("--strategy", strategy, "--baseline", "changed")
    assert shown(lab) == changed


def test_settings_alone_restart_no_daemon(lab):
    before = shown(lab), lab.daemon_pids()
    lab.qmgr("set server scheduling = False")
    lab.qmgr("set queue batch max_running = 0")
    lab.torque("pbsnodes", "-o", "-N", "broken", lab.node)

    lab.reset("--baseline", "first")

    assert (shown(lab), lab.daemon_pids()) == before


@ROUTES
def test_a_deleted_node_comes_back_usable(lab, strategy):
    before = shown(lab)
    lab.qmgr(f"delete node {lab.node}")

    lab.reset("--strategy", strategy, "--baseline", "first")

    assert shown(lab) == before
    lab.assert_runs_a_job()


def test_restore_needs_no_readable_database(lab):
    before = shown(lab)
    lab.run("kill", "-9", lab.daemon_pids()["pbs_server"])
    (lab.home / "server_priv/serverdb").write_text("rubbish")

    lab.reset("--strategy", "restore", "--baseline", "first")

    assert shown(lab) == before


@pytest.mark.thorough
def test_a_setting_that_torque_will_not_unset_is_undone_live(lab):
    before = shown(lab)
    lab.qmgr("set server scheduler_iteration = 5")

    lab.reset("--strategy", "qdel", "--baseline", "first")

    assert shown(lab) == before


def import_file(lab, text):
    file = lab.scratch / "typed.baseline"
    file.write_text("format = 1\n" + text)
    lab.reset("baseline", "import", "typed", file)


def test_a_short_file_in_ordinary_spellings_gives_a_working_torque(lab):
    needed = [lab.home / name for name in ("server_name", "pbs_environment")]
    before = [file.read_text() for file in needed]
    import_file(
        lab,
        """
        [server]
        scheduling = true
        default_queue = batch
        managers = bob@*, alice@*
        [queue batch]
        queue_type = e
        enabled = y
        started = 1
        priority = +05
        resources_default.walltime = 1:00:00
        resources_max.cput = 1:0:0:90
        resources_max.mem = 4G
        [node {{host}}]
        gpus = 0
        properties = fast, big
        [file {{host}} mom_priv/prologue]
        mode = 0755
        content =
            | #!/bin/sh
        """,
    )

    lab.reset("--strategy", "qdel", "--baseline", "typed")

    assert [file.read_text() for file in needed] == before
    assert (lab.home / "sched_priv/sched_config").exists()
    lab.assert_runs_a_job()


def test_what_the_server_refuses_is_reported_as_its_answer(lab):
    lab.reset("baseline", "export", "first", lab.scratch / "first")
    text = (lab.scratch / "first").read_text().partition("format = 1\n")[2]
    import_file(lab, text.replace("[server]\n", "[server]\ndefault_gpu_mode = odd\n"))

    outcome = lab.pbsreset("--strategy", "qdel", "--baseline", "typed")

    assert outcome.code == 1 and "the server would not set server default_gpu_mode" in outcome.err
    assert "set server scheduling = True" in lab.configuration()


def test_a_sites_own_logs_are_neither_rewound_nor_deleted(lab):
    logs = [lab.home / "mom_priv" / name for name in ("prologue.log", "health_log.1")]
    lab.undo.callback(lab.run, "rm", "-f", *logs)
    logs[0].write_text("early")
    lab.reset("baseline", "save", "logged")
    for log in logs:
        log.write_text("early and late")

    lab.reset("--baseline", "logged")

    assert [log.read_text() for log in logs] == ["early and late"] * 2

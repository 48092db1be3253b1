"""DAGs, on the real HTCondor."""

import time

import pytest

from pbsreset.testing.contract.lab import wait_until

pytestmark = pytest.mark.real("htcondor")


def start_nested_dag(lab, folder, nodes=200, running=3, **commands):
    """Both DAGs have far more nodes than they may submit at once. Returns the outer one's file."""
    begun = folder / "begun"
    script = lab.script(f"echo >> '{begun}'\nexec {lab.sleep}")
    (folder / "node.sub").write_text(lab.description(script, **commands) + "queue\n")
    many = "".join(f"JOB n{n} node.sub\nCATEGORY n{n} c\n" for n in range(nodes))
    many += f"MAXJOBS c {running}\n"
    (folder / "inner.dag").write_text(many)
    (folder / "outer.dag").write_text(f"SUBDAG EXTERNAL inner inner.dag\n{many}")
    begun.touch()
    begun.chmod(0o666)
    submit = ["sh", "-c", 'cd "$0" && condor_submit_dag outer.dag', folder]
    lab.run(*submit, user=lab.user)
    wait_until(lambda: begun.stat().st_size == 2 * running, "the nodes of both DAGs to start")
    return begun


def reported(report, kind):
    return {text.split()[2] for text in report["warnings"] if text.startswith(f"{kind} file")}


@pytest.mark.parametrize(
    "strategy",
    ["fast-kill", *(pytest.param(name, marks=pytest.mark.long) for name in ("qdel", "wipe"))],
)
def test_nested_dags_stop_for_good_and_their_files_are_reported(lab, strategy):
    folder = lab.dag_folder()
    start_nested_dag(lab, folder)
    before = set(folder.iterdir())

    report = lab.reset("--strategy", strategy)

    lab.assert_empty()
    assert report["jobs_removed"] == 8
    assert not [one for one in lab.pool.processes() if one.name() == "condor_dagman"]
    rescues, locks = set(folder.glob("*.rescue*")), set(folder.glob("*.lock"))
    assert reported(report, "rescue") == set(map(str, rescues))
    assert reported(report, "lock") == set(map(str, locks))
    assert {file.name.partition(".")[0] for file in rescues | locks} == {"inner", "outer"}
    assert strategy != "wipe" or len(locks) == 2
    assert strategy != "qdel" or len(rescues) == 2
    assert {file for file in before if file.suffix != ".lock"} <= set(folder.iterdir())
    sizes = {file: file.stat().st_size for file in folder.iterdir()}
    lab.assert_runs_a_job()
    assert {file: file.stat().st_size for file in folder.iterdir()} == sizes
    assert lab.reset()["warnings"] == []


@pytest.mark.long
@pytest.mark.parametrize("strategy", ["qdel", "fast-kill"])
def test_a_final_node_does_not_keep_a_dag_alive(lab, strategy):
    folder = lab.dag_folder() / "it's a [folder]"
    folder.mkdir()
    folder.chmod(0o777)
    (folder / "node.sub").write_text(lab.description(lab.script(f"exec {lab.sleep}")) + "queue\n")
    (folder / "a.dag").write_text("JOB a node.sub\nFINAL z node.sub\n")
    lab.run("sh", "-c", 'cd "$0" && condor_submit_dag a.dag', folder, user=lab.user)
    wait_until(lab.processes, "the node to start")

    report = lab.reset("--strategy", strategy)

    lab.assert_empty()
    assert any(f"{folder}/a.dag.rescue001" in text for text in report["warnings"])


@pytest.mark.parametrize("universe", ["vanilla", pytest.param("scheduler", marks=pytest.mark.long)])
def test_a_kill_rate_spreads_the_deaths_and_nothing_starts_again(lab, universe):
    begun = start_nested_dag(lab, lab.dag_folder(), running=4, max_retries=5, universe=universe)
    last_whole, processes = time.monotonic(), set(lab.processes())
    assert len(processes) == 8

    reset = lab.spawn(*lab.command("--kill-rate", "2"))
    while True:
        looked, code = time.monotonic(), reset.poll()
        if not (alive := processes & set(lab.processes())):
            break
        if alive == processes:
            last_whole = looked
        assert code is None
        time.sleep(0.02)
    span = time.monotonic() - last_whole

    assert reset.wait(60) == 0
    lab.assert_empty()
    # Eight deaths at two a second span 3.5 s. A busy machine can only make that seem longer.
    assert span > 2
    assert begun.stat().st_size == 8


@pytest.mark.long
def test_a_dag_that_an_interrupted_reset_held_is_released(lab):
    start_nested_dag(lab, lab.dag_folder())
    (held,) = lab.submit(state="held", user=lab.other_user)
    reset = lab.spawn(*lab.command("--kill-rate", "0.1", "--user", lab.user))
    wait_until(lambda: lab.count("held") == 3, "both DAGs to be held")

    reset.terminate()

    assert reset.wait(60) != 0
    assert [job.id for job in lab.jobs() if job.state == "held"] == [held]
    lab.reset()
    lab.assert_empty()

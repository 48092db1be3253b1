"""PTL tests that fail, hang and wreck their hosts. They run only under `pbsreset ptl`."""

import os
import signal
import time
from pathlib import Path
from unittest import SkipTest

from ptl.lib.pbs_testlib import JOB, MGR_CMD_DELETE, NODE, SERVER, Job
from ptl.utils.pbs_testsuite import PBSTestSuite, requirements
from ptl.utils.pbs_testusers import TEST_USER


class TestPlain(PBSTestSuite):
    def test_1_passes_and_litters(self):
        Path("litter").touch()

    def test_2_fails_until_it_is_mended(self):
        job = self.server.submit(Job(TEST_USER))
        self.server.expect(JOB, {"job_state": "R"}, id=job)
        self.assertTrue(Path(__file__).with_name("mended").exists(), "not mended")

    @requirements(num_moms=2)
    def test_3_needs_two_moms(self):
        job = Job(TEST_USER, {"Resource_List.select": "2", "Resource_List.place": "scatter"})
        self.server.expect(JOB, {"job_state": "R"}, id=self.server.submit(job))


class TestRough(PBSTestSuite):
    def test_1_dies(self):
        os.kill(os.getpid(), signal.SIGKILL)

    def test_2_hangs(self):
        signal.alarm(0)
        time.sleep(3600)

    def test_3_wrecks_its_host_and_passes(self):
        self.addCleanup(os.remove, "/etc/pbs.conf")

    def test_4_passes(self):
        self.assertTrue(self.server.isUp())


class TestHot(PBSTestSuite):
    def test_1_leaves_the_server_in_a_hot_start(self):
        self.server.expect(JOB, {"job_state": "R"}, id=self.server.submit(Job(TEST_USER)))
        self.server.qterm(manner="immediate")
        program = f"{self.server.pbs_conf['PBS_EXEC']}/sbin/pbs_server"
        self.du.run_cmd(cmd=[program, "-t", "hot"], sudo=True)
        self.server.expect(SERVER, {"server_state": "Hot_Start"})


class TestLater(PBSTestSuite):
    def test_1_finds_the_server_scheduling(self):
        self.assertNotEqual(self.server.status(SERVER)[0]["server_state"], "Hot_Start")


class TestUnready(PBSTestSuite):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        raise RuntimeError("not ready")

    def test_never_runs(self):
        self.fail()


class TestOneHost(PBSTestSuite):
    def test_1_has_one_node(self):
        self.assertEqual([node["id"] for node in self.server.status(NODE)], ["ptlhost"])


def runs_a_job_on(test, hosts):
    test.assertEqual([node["id"] for node in test.server.status(NODE)], hosts)
    wanted = {"Resource_List.select": str(len(hosts)), "Resource_List.place": "scatter"}
    test.server.expect(JOB, {"job_state": "R"}, id=test.server.submit(Job(TEST_USER, wanted)))


@requirements(num_moms=3)
class TestThreeMoms(PBSTestSuite):
    def test_1_deletes_the_first_node(self):
        self.server.manager(MGR_CMD_DELETE, NODE, id="ptlhost")

    def test_2_finds_all_in_their_order(self):
        runs_a_job_on(self, ["ptlhost", "ptlhost1", "ptlhost2"])


@requirements(no_mom_on_server=True)
class TestMomElsewhere(PBSTestSuite):
    def test_1_runs_a_job_there(self):
        runs_a_job_on(self, ["ptlhost1"])

    def test_2_does_so_again(self):
        self.test_1_runs_a_job_there()


@requirements(num_comms=2)
class TestTwoComms(PBSTestSuite):
    def test_1_finds_both_and_changes_one(self):
        runs_a_job_on(self, ["ptlhost"])
        self.assertTrue(self.comms["ptlhost1"].isUp(max_attempts=1))
        # On a pbs_comm's own host, PTL puts back only a few settings, and removes none.
        self.assertEqual(self.du.parse_pbs_config("ptlhost1")["PBS_CORE_LIMIT"], "unlimited")
        self.du.set_pbs_config("ptlhost1", confs={"PBS_CORE_LIMIT": "3"})

    def test_2_does_so_again(self):
        self.test_1_finds_both_and_changes_one()


class TestLooping(PBSTestSuite):
    def test_1_leaves_the_scheduler_looping(self):
        hook = {"event": "execjob_preresume", "enabled": "True"}
        self.server.create_import_hook("no_resuming", hook, "import pbs\npbs.event().reject('no')")
        job = self.server.submit(Job(TEST_USER))
        self.server.expect(JOB, {"job_state": "R", "substate": 42}, id=job)
        self.server.sigjob(job, "suspend")
        self.server.sigjob(job, "resume")
        self.scheduler.log_match(f"{job};Failed to run")

    def test_2_runs_a_job(self):
        runs_a_job_on(self, ["ptlhost"])


class TestSabotage(PBSTestSuite):
    """Each test needs a sound PBS, and leaves it broken."""

    def runs_a_job_and_signals(self, daemon, signal_name):
        runs_a_job_on(self, ["ptlhost"])
        self.server.cleanup_jobs()
        self.addCleanup(daemon.signal, signal_name)

    def test_1_freezes_the_scheduler(self):
        self.runs_a_job_and_signals(self.scheduler, "-STOP")

    def test_2_kills_the_scheduler(self):
        self.runs_a_job_and_signals(self.scheduler, "-KILL")

    def test_3_freezes_the_mom(self):
        self.runs_a_job_and_signals(self.mom, "-STOP")

    def test_4_runs_a_job(self):
        runs_a_job_on(self, ["ptlhost"])


class TestLong(PBSTestSuite):
    def test_1(self):
        time.sleep(15)

    def test_2(self):
        time.sleep(15)

    def test_3(self):
        time.sleep(15)

    def test_4(self):
        time.sleep(15)


class TestLongWithFixture(TestLong):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()


class Quick(PBSTestSuite):
    """Leaves out PTL's set-up, which takes most of a short run."""

    @classmethod
    def setUpClass(cls):
        cls._testMethodName, cls.conf = "setUpClass", {}

    @classmethod
    def tearDownClass(cls):
        pass

    def setUp(self):
        pass

    def tearDown(self):
        pass

    @staticmethod
    def needs_mending():
        assert Path(__file__).with_name("mended").exists(), "not mended"


class TestDemanding(Quick):
    def test_1_passes(self):
        pass

    @requirements(num_moms=2)
    def test_2_is_skipped(self):
        pass

    def test_3_passes(self):
        pass


class TestSkipped(Quick):
    @classmethod
    def setUpClass(cls):
        raise SkipTest("no such hardware")

    def test_1_is_skipped(self):
        self.fail()


class Mixin:
    pass


class TestMixed(Mixin, Quick):
    def test_1_passes(self):
        pass


class TestUnmade(Quick):
    def __init__(self, name):
        super().__init__(name)
        self.needs_mending()

    def test_1_passes(self):
        pass


class TestUntidy(Quick):
    @classmethod
    def tearDownClass(cls):
        cls.needs_mending()

    def test_1_passes(self):
        pass


class TestSlow(Quick):
    def setUp(self):
        time.sleep(4)
        # Stand in for PTL's alarm, which is at least ten minutes away.
        signal.alarm(1)

    def test_1_outlasts_ptls_limit(self):
        time.sleep(1.5)

    def test_2_outlasts_ours(self):
        time.sleep(60)


class TestMany(Quick):
    pass


for number in range(12):

    def fails(self):
        self.fail()

    fails.__name__ = f"test_{number:x}"
    setattr(TestMany, fails.__name__, fails)

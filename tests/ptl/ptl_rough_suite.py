"""PTL tests that fail, hang and wreck their hosts. They run only under `pbsreset ptl`."""

import os
import signal
import time
from pathlib import Path
from unittest import SkipTest

from ptl.lib.pbs_testlib import JOB, SERVER, Job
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

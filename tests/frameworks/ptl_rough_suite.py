"""PTL tests that fail, hang and wreck their hosts. They run only under `pbsreset ptl`."""

import os
import signal
import time
from pathlib import Path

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

"""A PTL suite that passes with the drop-in and without. PTL runs the tests in order of name."""

import time
from contextlib import suppress
from pathlib import Path

from ptl.lib.pbs_testlib import (
    JOB,
    MGR_CMD_CREATE,
    MGR_CMD_SET,
    NODE,
    QUEUE,
    RESV,
    RSC,
    SCHED,
    SERVER,
    Job,
    Reservation,
)
from ptl.utils.pbs_testsuite import PBSTestSuite
from ptl.utils.pbs_testusers import TEST_USER

import pbsreset


def view(test):
    """What PTL's objects remember, and then what PBS says."""
    server, scheduler = test.server, test.scheduler
    remembered = [
        sorted(server.queues),
        sorted(server.hooks),
        sorted(server.resources),
        dict(test.mom.config),
        dict(scheduler.sched_config),
        list(scheduler.dedicated_time or []),
    ]
    printed = [
        test.du.run_cmd(cmd=[f"{server.pbs_conf['PBS_EXEC']}/bin/qmgr", "-c", directive])["out"]
        for directive in ("print server", "print sched", "print node @default", "print hook")
    ]
    names = ("mom_priv/config", "sched_priv/sched_config", "sched_priv/dedicated_time")
    files = [test.du.cat(filename=f"{server.pbs_conf['PBS_HOME']}/{n}")["out"] for n in names]
    # The init script adds this line whenever PTL restarts the MoM, as it does to drop vnodes.
    files = [[line for line in file if "$restrict_user_maxsysid" not in line] for file in files]
    # PTL makes the node anew each time, which changes its times. It unsets the other two, and they
    # return if it then restarts the server, as it does to edit pbs.conf.
    varying = ("_time = ", "max_job_sequence_id = 9999999", "resend_term_delay = 5")
    lines = [line for text in printed for line in text if not any(one in line for one in varying)]
    return remembered, sorted(lines), files, server.status(JOB), server.status(RESV)


def reserve(server):
    now = int(time.time())
    reservation = server.submit(
        Reservation(TEST_USER, {"reserve_start": now + 3600, "reserve_end": now + 3700})
    )
    server.expect(RESV, {"reserve_state": "RESV_CONFIRMED"}, id=reservation)
    return reservation


def start(server):
    job = Job(TEST_USER)
    job.set_sleep_time(300)
    job_id = server.submit(job)
    server.expect(JOB, {"job_state": "R"}, id=job_id)
    return job_id


class TestReverts(PBSTestSuite):
    maxDiff = None

    def test_1_leaves_a_mess(self):
        server = self.server
        type(self).first_view = view(self)
        type(self).job = start(server)
        reserve(server)
        # Enable it, or its listing would end in a wrapped line. PTL then misses the next queue.
        enabled = {"queue_type": "execution", "enabled": "True"}
        server.manager(MGR_CMD_CREATE, QUEUE, enabled, id="extra")
        server.manager(MGR_CMD_CREATE, RSC, {"type": "long"}, id="tokens")
        server.manager(MGR_CMD_SET, SERVER, {"comment": "mess", "job_history_enable": "True"})
        server.manager(MGR_CMD_SET, SCHED, {"log_events": 2047}, id="default")
        server.manager(MGR_CMD_SET, NODE, {"resources_available.ncpus": 9}, id=self.mom.shortname)
        server.create_import_hook("extra", {"event": "queuejob"}, "import pbs")
        self.scheduler.set_sched_config({"strict_ordering": "True ALL"})
        self.scheduler.add_dedicated_time(start=time.time() + 9000, end=time.time() + 9900)
        self.mom.add_config({"$logevent": "0xffffffff"})
        server.manager(MGR_CMD_CREATE, QUEUE, {"queue_type": "execution"}, id="logged")
        server.log_match("logged", max_attempts=1)

    def test_2_finds_none_of_it_but_the_logs(self):
        self.server.log_match("logged", existence=False)
        self.assertNotIn("resources_assigned.ncpus", self.server.status(QUEUE, id="workq")[0])
        self.assertEqual(view(self), self.first_view)
        self.server.log_match(f"{self.job};Job Queued", n="ALL", max_attempts=1)

    def test_3_each_clean_up_spares_the_other_kind(self):
        server = self.server
        reservation, _ = reserve(server), start(server)
        self.assertTrue(server.cleanup_jobs())
        self.assertEqual(server.status(JOB), [])
        self.assertEqual([one["id"] for one in server.status(RESV)], [reservation])
        job = start(server)
        server.cleanup_reservations()
        self.assertEqual(server.status(RESV), [])
        server.expect(JOB, {"job_state": "R"}, id=job, max_attempts=1)

    def test_4_a_clean_up_does_not_start_a_stopped_daemon(self):
        start(self.server)
        self.scheduler.stop()
        self.server.cleanup_jobs()
        self.assertEqual(self.server.status(JOB), [])
        self.assertIsNone(self.scheduler._all_instance_pids())

    def test_5_jobs_run_again_and_the_baseline_is_lost(self):
        self.assertTrue(start(self.server))
        self.server.manager(MGR_CMD_SET, SERVER, {"comment": "mess"})
        with suppress(pbsreset.Refused):
            pbsreset.delete_baseline("ptl-drop-in", server=self.server.hostname)

    def test_6_ptl_has_stepped_in(self):
        self.assertEqual(view(self), self.first_view)
        self.server.manager(MGR_CMD_SET, SERVER, {"comment": "mess"})

    def test_7_so_has_a_new_baseline(self):
        self.assertEqual(view(self), self.first_view)
        self.server.manager(MGR_CMD_SET, SERVER, {"comment": "mess"})
        self.scheduler.set_sched_config({"strict_ordering": "True ALL"})


class TestSecondClass(PBSTestSuite):
    maxDiff = None

    def test_1_finds_nothing_of_the_first(self):
        self.scheduler.parse_sched_config()
        self.assertEqual(view(self), TestReverts.first_view)
        self.assertIs(self.server.queues["workq"].server, self.server)
        self.environment().write_text(self.environment().read_text() + "KEPT=1\n")

    def test_2_finds_what_ptl_does_not_revert(self):
        text = self.environment().read_text()
        self.environment().write_text(text.replace("KEPT=1\n", ""))
        self.assertIn("KEPT=1", text)

    def environment(self):
        return Path(self.server.pbs_conf["PBS_HOME"], "pbs_environment")


class TestSwitches(PBSTestSuite):
    del_hooks = revert_hooks = sched_revert_to_defaults = False

    def test_1_changes(self):
        self.server.create_import_hook("kept", {"event": "queuejob"}, "import pbs")
        self.scheduler.set_sched_config({"strict_ordering": "True ALL"})
        self.server.manager(MGR_CMD_SET, SERVER, {"comment": "mess"})

    def test_2_only_what_is_switched_on_was_reverted(self):
        self.assertTrue(self.server.delete_hook("kept"))
        self.scheduler.parse_sched_config()
        self.assertEqual(self.scheduler.sched_config["strict_ordering"], "True ALL")
        self.assertNotIn("comment", self.server.status(SERVER)[0])

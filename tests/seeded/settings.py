"""Odd settings. Each is taken back when the lab closes."""

import os
import signal

from tests.seeded.oddity import Catalogue

SETTINGS = Catalogue()
_REAL_PBS = ("openpbs", "real")
_ACCEPT = "import pbs\npbs.event().accept()\n"


@SETTINGS.add("openpbs")
def history(lab):
    lab.keep_history()


@SETTINGS.add("openpbs", blocks_jobs=True)
def scheduling_off(lab):
    lab.set_server("scheduling", "False")


@SETTINGS.add("openpbs", blocks_jobs=True)
def queue_closed(lab):
    lab.qmgr("set queue workq enabled=False", "set queue workq enabled=True")


@SETTINGS.add("openpbs")
def periodic_hook(lab):
    lab.hook("tick", "periodic", _ACCEPT, freq=600)


@SETTINGS.add(*_REAL_PBS, blocks_jobs=True, dies_with_server=True)
def node_offline(lab):
    lab.pbs("pbsnodes", "-o", "-C", "for a test", lab.node)
    lab.undo.callback(lab.pbs, "pbsnodes", "-r", lab.node, check=False)
    lab.undo.callback(lab.pbs, "qmgr", "-c", f"unset node {lab.node} comment", check=False)


@SETTINGS.add(*_REAL_PBS)
def periodic_hook_without_a_script(lab):
    lab.qmgr("create hook bare event=periodic,freq=60", "delete hook bare")


@SETTINGS.add(*_REAL_PBS)
def slow_end_hook(lab):
    lab.hook("slow", "execjob_end", "import time\ntime.sleep(1)\n" + _ACCEPT)


# To a baseline, an attribute that is unset is the same as one that has its default.
@SETTINGS.add(*_REAL_PBS, "state-preserved", dies_with_server=True)
def unset_defaults(lab):
    for name, default in {"resend_term_delay": 5, "node_fail_requeue": 310}.items():
        lab.qmgr(f"unset server {name}", f"set server {name}={default}")


@SETTINGS.add(*_REAL_PBS)
def secretive_server(lab):
    lab.qmgr("set server query_other_jobs=False", "set server query_other_jobs=True")
    lab.qmgr("set server log_events=0", "set server log_events=511")


@SETTINGS.add(*_REAL_PBS)
def routing_queue(lab):
    attributes = "queue_type=route,route_destinations=workq,enabled=True,started=True"
    lab.qmgr(f"create queue hall {attributes}", "delete queue hall")
    lab.qmgr("set server default_queue=hall", "set server default_queue=workq")


@SETTINGS.add(*_REAL_PBS)
def node_resource(lab):
    lab.qmgr("create resource seats type=long,flag=nh", "delete resource seats")
    name = "resources_available.seats"
    lab.qmgr(f"set node {lab.node} {name}=4", f"unset node {lab.node} {name}")


@SETTINGS.add(*_REAL_PBS)
def silent_mom(lab):
    def write(text):
        file.write_text(text)
        if pid := lab.daemon_pids().get("pbs_mom"):
            os.kill(pid, signal.SIGHUP)

    file = lab.home / "mom_priv/config"
    lab.undo.callback(write, file.read_text())
    write(file.read_text() + "$logevent 0\n")

"""A host that drops out of a replacement keeps its old home, and is taken back to it later."""

import shutil
from pathlib import Path

import pytest

# A host's home is the file HOST.home, and its old home HOST.old-TOKEN. No other host is called.
_TWO_HOSTS = """
import os
from complete import Complete
from pbsreset.plugin import SchedulerError

class TwoHosts(Complete):
    def __init__(self, session):
        super().__init__(session)
        self.disks, self.trouble = self.home.parent, os.environ["TOY_TROUBLE"]
        self.hosts, chain, here = session.hosts, session.hosts.chain, session.hosts.here
        self.hosts.chain = lambda calls: chain({here: calls[here]} if here in calls else {})

    def reached(self):
        if self.trouble == "away":
            self.hosts.uninspected["far"] = "no route"
        return self.hosts.reachable()[1:]

    def other_hosts(self):
        self.reached()
        return ["far"]

    def rebuild(self):
        super().rebuild()
        for host in self.reached():
            (self.disks / f"{host}.home").write_text("half")
        if self.trouble == "drops out":
            self.trouble = "away"
        if not self.reached():
            raise SchedulerError("cannot build")
        (self.disks / "far.home").write_text("new")

    def keep_old_home(self, token):
        self.drop_old_home()
        for host in self.reached():
            (self.disks / f"{host}.old-{token}").write_text((self.disks / "far.home").read_text())
        return True

    def bring_back_old_home(self, token):
        self.bring_back_hosts(dict.fromkeys(self.reached(), token))

    def bring_back_hosts(self, tokens):
        for host, token in tokens.items():
            (self.disks / "far.home").write_text((self.disks / f"{host}.old-{token}").read_text())

    def drop_old_home(self):
        for host in self.reached():
            for old in self.disks.glob(f"{host}.old-*"):
                old.unlink()

    def nothing(self, *arguments):
        pass

    check_means = stop_hosts = nothing
"""


@pytest.mark.parametrize(("strategy", "home"), [("auto", "old"), ("wipe", "new")])
def test_the_next_reset_that_reaches_it_takes_it_back(toy, strategy, home):
    shutil.copy(Path(__file__).with_name("complete.py"), toy.site)
    toy.install("two", _TWO_HOSTS, schedulers={"two": "two:TwoHosts"})
    far = toy.home.with_name("far.home")
    far.write_text("old")

    def run(strategy, trouble=""):
        words = "--server", "toyserver", "--strategy", strategy
        return toy.run(*words, scheduler="two", environment={"TOY_TROUBLE": trouble})

    first = run("wipe", "drops out")
    assert first.code == 1 and "far may be half replaced" in first.err
    assert not (toy.home / "stopped").exists()
    assert run(strategy, "away").code == 1 and far.read_text() == "half"

    last = run(strategy)
    assert last.code == 0 and "far went back to its old home" in last.err
    assert far.read_text() == home and not list(far.parent.glob("far.old-*"))
    assert not Path(f"{toy.home}.pbsreset/journal.json").exists()

"""An installation's configuration as PBS's own commands and its files show it."""

import os
import re
import signal
import stat
import subprocess
from contextlib import suppress

import psutil

import pbsreset
from pbsreset.testing.contract.lab import wait_until

_FILES = [
    "pbs_environment",
    "mom_priv/config",
    "mom_priv/config.d/*",
    "mom_priv/*logue",
    "sched_priv*/sched_config",
    "sched_priv*/resource_group",
    "sched_priv*/holidays",
    "sched_priv*/dedicated_time",
    "*_priv/hooks/*.PY",
    "*_priv/hooks/*.CF",
]
# A vnode that no MoM defines is given its arch at the next report.
_CHANGES_BY_ITSELF = re.compile(r"set (node|sched) \S* ?state \+?=|set node by-hand \S*arch |#|$")


class Site:
    def __init__(self, lab):
        self.lab = lab
        self.home = lab.home
        self.state = lab.scratch / "state"

    def save(self, name="saved", copy=False):
        pbsreset.save_baseline(name, cold_copy=copy, scheduler="openpbs")

    def diff(self, name="saved"):
        return pbsreset.diff_baseline(name, scheduler="openpbs")

    def reset(self, strategy="qdel", name="saved"):
        """A strategy that is named never falls back, so the default proves the live route."""
        return pbsreset.reset(strategy, baseline=name, scheduler="openpbs")

    def qmgr(self, *directives, check=True):
        for directive in directives:
            self.lab.qmgr(directive, check=check)

    def append(self, name, text, mode=None):
        file = self.home / name
        file.parent.mkdir(mode=0o750, exist_ok=True)
        with file.open("ab") as out:
            out.write(os.fsencode(text))
        if mode:
            file.chmod(mode)

    def hook_text(self, name, content, text, kind="hook", check=True):
        file = self.lab.scratch / "text"
        file.write_bytes(os.fsencode(text))
        self.qmgr(f"import {kind} {name} application/x-{content} default {file}", check=check)

    def await_hook_copies(self):
        def texts(folder, name):
            return {file.name: file.read_bytes() for file in folder.glob(f"{name}.*")}

        def copied():
            server, mom = self.home / "server_priv/hooks", self.home / "mom_priv/hooks"
            for name in {file.stem for file in self.home.glob("*_priv/hooks/*.HK")}:
                original = texts(server, name)
                on_moms = re.search(rb"event=.*exec", original.get(f"{name}.HK", b""))
                if texts(mom, name) != (original if on_moms else {}):
                    return False
            return True

        try:
            wait_until(copied, "the MoM to get its hooks", 5)
        except AssertionError:
            # The server sends nothing to a MoM that it once saw with a vnode in state-unknown.
            self.restart_mom()
            wait_until(copied, "the new MoM to get its hooks")

    def hang_up(self, daemon):
        os.kill(self.lab.daemon_pids()[daemon], signal.SIGHUP)

    def node(self, name=None):
        return self.lab.pbs("pbsnodes", "-v", name or self.lab.node, check=False).out

    def restart_mom(self):
        mom = psutil.Process(self.lab.daemon_pids()["pbs_mom"])
        mom.terminate()
        wait_until(lambda: "down" in self.node(), "the MoM to be missed")
        wait_until(lambda: "pbs_mom" not in self.lab.daemon_pids(), "the MoM to end")
        self.start_daemon("pbs_mom")
        self.await_node()

    def start_daemon(self, *words):
        self.lab.run(self.lab.bin.parent / "sbin" / words[0], *words[1:])

    def await_node(self):
        wait_until(lambda: re.search("state = (free|offline)\n", self.node()), "the node")

    def define_vnodes(self, file, *lines):
        self.append(f"mom_priv/config.d/{file}", "\n".join(["$configversion 2", *lines, ""]))
        self.restart_mom()

    def add_scheduler(self, name, partition):
        folder = self.home / f"sched_priv_{name}"
        subprocess.run(["cp", "-aT", self.home / "sched_priv", folder], check=True)
        (self.home / f"sched_logs_{name}").mkdir(exist_ok=True)
        self.qmgr(f"create sched {name} partition={partition},sched_host={self.lab.node}")
        self.start_daemon("pbs_sched", "-I", name)
        self.qmgr(f"set sched {name} scheduling=True")

    def further_schedulers(self):
        found = {}
        for process in psutil.process_iter(["name"]) if self.lab.real else ():
            with suppress(psutil.Error, FileNotFoundError):
                if process.info["name"] == "pbs_sched" and "-I" in process.cmdline():
                    # Another worker's private OpenPBS may have one of the same name.
                    conf = process.environ().get("PBS_CONF_FILE", "/etc/pbs.conf")
                    if self.lab.conf.samefile(conf):
                        found[process.cmdline()[-1]] = process
        return found

    def usage(self):
        listing = self.lab.pbs("../sbin/pbsfs").out if self.lab.real else ""
        return sorted(re.findall(r"^(\S+)\s*:.* Usage: (?!1 )(\S+)", listing, re.MULTILINE))

    def files(self):
        return [self.lab.conf, *(file for name in _FILES for file in sorted(self.home.glob(name)))]

    def assert_shows(self, expected):
        """Part by part, which keeps a failure's message short."""
        shown = self.shown()
        assert {*shown["qmgr"]} ^ {*expected["qmgr"]} == set()
        assert [key for key in shown | expected if shown.get(key) != expected.get(key)] == []

    def shown(self):
        """Sorted, because a resource or hook that was made again is listed last."""
        listings = ["print server", "print sched", "print node @default", "print hook"]
        text = "".join(self.lab.qmgr(listing, check=False) for listing in listings)
        lines = [line for line in text.split("\n") if not _CHANGES_BY_ITSELF.match(line)]
        return {
            "qmgr": sorted(lines),
            "order": re.findall(r"(?m)^create ((?:queue|node) \S+)", text),
            "offline": sorted(
                block.split()[0]
                for block in self.lab.pbs("pbsnodes", "-av").out.split("\n\n")
                if re.search(r" state = \S*offline", block)
            ),
            "pbshooks": sorted(self.lab.qmgr("list pbshook").strip().split("\n\n")),
            "usage": self.usage(),
            "schedulers": sorted(self.further_schedulers()),
            **{
                str(file): (oct(stat.S_IMODE(file.stat().st_mode)), file.read_bytes())
                for file in self.files()
            },
        }

"""The machine's own Slurm and HTCondor, in the units of their packages. For `--guest`."""

import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

import psutil

from benchmark.htcondor_pool import FOLDERS, PrivatePool
from pbsreset.testing.contract.lab import is_alive, wait_until
from tests.labs.htcondor import HTCondorLab
from tests.labs.slurm import SlurmLab

CGROUPS = Path("/sys/fs/cgroup/system.slice")


def systemctl(*words):
    return subprocess.run(["systemctl", *words], check=True, capture_output=True, text=True).stdout


def start(*units):
    # A unit that is not loaded has no count of starts to reset.
    with suppress(subprocess.CalledProcessError):
        systemctl("reset-failed", *units)
    systemctl("start", *units)


def unit_of(pid):
    path = Path(f"/proc/{pid}/cgroup").read_text().strip()
    return path.split("/")[2].removesuffix(".service")


def members(cgroup):
    pids = []
    for file in cgroup.glob("**/cgroup.procs"):
        with suppress(OSError):
            pids += map(int, file.read_text().split())
    return pids


class SystemdLab:
    """What both labs have. With `through_sudo`, an ordinary user runs `pbsreset --sudo`."""

    def __init__(self, through_sudo, *arguments):
        self.through_sudo = through_sudo
        super().__init__(*arguments)

    def pbsreset(self, *arguments, **options):
        if self.through_sudo and "user" not in options:
            arguments, options = (*arguments, "--sudo"), {**options, "user": self.user}
        return super().pbsreset(*arguments, **options)

    def reset(self, *arguments, **options):
        """Every reset that succeeds must also leave each daemon in its unit."""
        report = super().reset(*arguments, **options)
        self.assert_in_units()
        return report


class SystemdSlurmLab(SystemdLab, SlurmLab):
    units = ("slurmctld", "slurmd")

    def pid(self, daemon):
        """By name, since there is no pid file, and so that one outside its unit is found too."""
        found = [one for one in psutil.process_iter(["name"]) if one.info["name"] == daemon]
        return next((one.pid for one in found if is_alive(one.pid)), None)

    def assert_in_units(self):
        assert tuple(unit_of(self.pid(name)) for name in self.units) == self.units

    def start_daemons(self):
        start(*self.units)
        wait_until(lambda: self.node_state() == "idle", "the node to be idle")

    def start_afresh(self):
        self.kill(*self.units)
        systemctl("stop", *self.units)
        for cgroup in self.job_cgroups():
            (cgroup / "cgroup.kill").write_text("1")
            wait_until(lambda: not members(cgroup), "a job's processes to die")  # noqa: B023
            for folder in sorted(cgroup.glob("**/"), reverse=True):
                folder.rmdir()
        # The job numbers start again, so the database must not have them.
        tables = "DELETE FROM lab_job_table; DELETE FROM lab_step_table"
        emptied = self.run("mariadb", "slurm_acct_db", "--execute", tables, check=False)
        # Just after a boot, the cluster may not have been registered yet.
        assert not emptied.code or "doesn't exist" in emptied.err, emptied
        super().start_afresh()

    def job_cgroups(self):
        return sorted(CGROUPS.glob("*slurmstepd.scope/job_*"))

    def leftovers(self):
        return [*super().leftovers(), *map(str, self.job_cgroups())]


class MachinePool(PrivatePool):
    def __init__(self):
        self.user, self.environment = None, {}
        self.config = Path("/etc/condor/config.d/50-guest.config")
        self.folders = {name: Path("/var", place) for name, place in FOLDERS.items()}

    def processes(self):
        found = psutil.process_iter(["name"])
        return [one for one in found if one.info["name"].startswith("condor_")]

    def start(self):
        self.stop()
        for name in ("SPOOL", "EXECUTE"):
            for entry in self.folders[name].iterdir():
                shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
        start("condor")
        self.wait_until_ready()

    def wait_until_ready(self):
        wait_until(lambda: not self._not_ready(), "the pool")

    def stop(self):
        systemctl("stop", "--no-block", "condor")
        super().stop()
        systemctl("stop", "condor")


class SystemdCondorLab(SystemdLab, HTCondorLab):
    units = ("condor",)

    def __init__(self, through_sudo):
        super().__init__(through_sudo, MachinePool())

    def open(self):
        """Daemons that their unit has only just started do not answer yet."""
        super().open()
        self.pool.wait_until_ready()

    def assert_in_units(self):
        assert set(map(unit_of, self.daemon_pids().values())) == {"condor"}

    def job_cgroups(self):
        return sorted(CGROUPS.glob("**/*_slot[0-9]*"))

    def leftovers(self):
        return [*super().leftovers(), *map(str, self.job_cgroups())]


LABS = {"slurm": SystemdSlurmLab, "htcondor": SystemdCondorLab}

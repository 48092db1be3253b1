"""`pbsreset private --ssh`, and what a start that is refused leaves behind."""

import os
import pwd
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from pbsreset.testing import PrivateScheduler
from pbsreset.testing.contract.lab import is_alive, wait_until

pytestmark = pytest.mark.real("slurm")
needs_sshd = pytest.mark.skipif(not os.path.exists("/usr/sbin/sshd"), reason="needs sshd")
PRIVATE = [sys.executable, "-m", "pbsreset", "private", "--scheduler", "slurm", "--no-accounting"]


@needs_sshd
def test_an_ordinary_users_login_reaches_it_and_outlasts_a_reset(lab):
    script = f"""
        ssh localhost "sbatch -Q --hold --wrap true; setsid {lab.sleeper("login")} >&- 2>&- <&- &"
        squeue -h -o %T; {sys.executable} -m pbsreset >/dev/null
        ssh -F "$PBSRESET_SSH_CONFIG" pbsreset 'squeue -h; srun echo ran'
        pgrep -cf ^{lab.scratch}/login
        echo copied >source; scp -q source pbsreset:{lab.scratch}/copy; cat copy"""
    ssh_folder = Path(pwd.getpwnam(lab.user).pw_dir, ".ssh")
    had_folder = ssh_folder.exists()

    outcome = lab.run(*PRIVATE, "--ssh", "--", "sh", "-ec", script, user=lab.user)

    assert outcome.out.split() == ["PENDING", "ran", "1", "copied"]
    assert not lab.processes("login") and ssh_folder.exists() == had_folder


@needs_sshd
def test_only_its_key_logs_in_and_the_sshd_goes_with_it(lab):
    with PrivateScheduler("slurm", ssh=True, accounting=False) as private:
        port, key, config = private.ssh
        plain = [shutil.which("ssh", path=os.defpath), "-F", "none", "-p", str(port)]
        plain += ["-oBatchMode=yes", "-oStrictHostKeyChecking=no", "-oUserKnownHostsFile=/dev/null"]
        assert lab.run(*plain, "127.0.0.1", "true", check=False).code == 255
        said = lab.run(*plain, "-i", key, "127.0.0.1", "echo $SLURM_CONF").out
        assert said == f"{private.environment['SLURM_CONF']}\n"
        assert not config.parent.stat().st_mode & 0o077
        waiting = ["ssh", "localhost", "echo $$; exec sleep 600"]
        session = subprocess.Popen(waiting, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE)
        sleeper = int(session.stdout.readline())
    with session:
        wait_until(lambda: not is_alive(sleeper), "the login to end")
    assert lab.run(*plain, "-i", key, "127.0.0.1", "true", check=False).code == 255


def test_a_syntax_error_in_the_baseline_leaves_no_folder(lab):
    base, file = lab.scratch / "base", lab.scratch / "broken.baseline"
    file.write_text("format = 1\nscheduler = slurm\n[partition\n")
    words = [*PRIVATE, "--baseline", file, "--", "true"]

    outcome = lab.run(*words, environment={"PBSRESET_PRIVATE_DIR": str(base)}, check=False)

    assert outcome.code == 3 and "line 3" in outcome.err and "logs" not in outcome.err
    assert not list(base.glob("*/pbsreset-private-*"))

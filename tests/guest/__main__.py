"""Runs the tests on a throw-away Debian guest's own schedulers: `./run-tests --guest`."""

import argparse
import hashlib
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

_RELEASE = "trixie"
_PACKAGES = """
    systemd systemd-sysv udev dbus libpam-systemd linux-image-cloud-amd64 openssh-server sudo procps
    iproute2 munge slurmctld slurmd slurm-client slurmdbd mariadb-server condor python3-venv
    python3-pip python3-setuptools python3-psutil python3-sh python3-stevedore python3-pytest
    python3-pytest-timeout python3-pytest-xdist python3-hypothesis
"""
_TOOLS = {
    "mmdebstrap": "mmdebstrap",
    "mke2fs": "e2fsprogs",
    "qemu-system-x86_64": "qemu-system-x86",
    "ssh": "openssh-client",
    "git": "git",
}
_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "pbsreset-guest"
_CHECKOUT = "/opt/pbsreset"
_BOOT_SECONDS = 1800
# How much longer than on a real machine the tests wait.
_TIME_FACTOR = 5

_SYSTEMD, _CONTRACT = "tests/faults/test_systemd.py", "tests/contract/test_shipped.py"
_SLURM_UNITS = "munge mariadb slurmdbd slurmctld slurmd"


class Part(NamedTuple):
    units: str
    options: str
    suites: list[str]
    usual: str
    """Words from the names of the tests that run without --all."""


_PARTS = {
    "slurm": Part(
        _SLURM_UNITS,
        "--real slurm",
        [_SYSTEMD, _CONTRACT, "tests/schedulers/slurm/test_faults.py"],
        """no_pid_file in_their_units cgroups_go_with_it[wipe]
        awkward_jobs_go[fast-kill] baseline_comes_back[restore] killed_with_slurmctld_stopped
        to_the_baseline[control-group]""",
    ),
    "slurm-user": Part(
        _SLURM_UNITS,
        "--real slurm --through-sudo",
        [_CONTRACT],
        "another_users_jobs_go_on[qdel] baseline_comes_back[auto]",
    ),
    "htcondor": Part(
        "condor",
        "--real htcondor",
        [_SYSTEMD, _CONTRACT],
        "with_their_jobs[fast-kill] baseline_comes_back[restore]",
    ),
    # Debian has no OpenPBS, so the stand-in takes its place in pbs.service.
    "stand-in": Part("", "", [_SYSTEMD], "dead_mom freezer"),
}


def parse():
    parser = argparse.ArgumentParser(
        "./run-tests --guest", epilog="Other arguments go to pytest.", allow_abbrev=False
    )
    add = parser.add_argument
    add("--part", action="append", choices=list(_PARTS), help="run only this; may be repeated")
    add("--all", action="store_true", help="run the whole suites, which takes hours")
    add("--shell", action="store_true", help="open root's shell in the guest, and run no test")
    return parser.parse_known_args()


def run(*words, **options):
    return subprocess.run([str(word) for word in words], check=True, **options)


def installed_tree():
    """Debian with the packages. It is made once for each list of them."""
    packages = ",".join(_PACKAGES.split())
    tree = _CACHE / f"{_RELEASE}-{hashlib.sha256(packages.encode()).hexdigest()[:12]}"
    if not tree.exists():
        _CACHE.mkdir(mode=0o700, parents=True, exist_ok=True)
        unfinished = Path(tempfile.mkdtemp(prefix="unfinished-", dir=_CACHE))
        options = ["--variant=minbase", "--architectures=amd64", "--dpkgopt=force-unsafe-io"]
        try:
            unfinished.chmod(0o755)
            run("mmdebstrap", *options, f"--include={packages}", _RELEASE, unfinished)
            unfinished.rename(tree)
        finally:
            run("rm", "-rf", "--one-file-system", unfinished)
    return tree


def make_disk(tree, folder):
    """Add the checkout and the settings. That is done here, since emulation is slow."""
    root = folder / "root"
    run("cp", "--archive", "--reflink=auto", tree, root)
    # The checkout may be another user's, which git objects to.
    git = ["git", "-c", f"safe.directory={Path.cwd()}"]
    listed = run(*git, "ls-files", "-zco", "--exclude-standard", stdout=subprocess.PIPE).stdout
    for name in filter(os.path.isfile, os.fsdecode(listed).split("\0")):
        copy = root / _CHECKOUT.lstrip("/") / name
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(name, copy)
    run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / "key")
    (root / "root/.ssh").mkdir(exist_ok=True)
    shutil.copy(folder / "key.pub", root / "root/.ssh/authorized_keys")
    prepare = ["chroot", root, "sh", f"{_CHECKOUT}/tests/guest/prepare.sh"]
    run(*prepare, env={"PATH": "/usr/sbin:/usr/bin"})
    run("mke2fs", "-q", "-t", "ext4", "-d", root, folder / "disk", "4G", stdout=subprocess.DEVNULL)
    shutil.rmtree(root)


@contextmanager
def booted(tree, folder):
    """Yields the ssh command that leads into the guest, which reaches no network."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    (kernel,), (initrd,) = tree.glob("boot/vmlinuz-*"), tree.glob("boot/initrd.img-*")
    # With norandmaps a library has the same address in each process, so QEMU translates it once.
    boot = "root=/dev/vda rw console=ttyS0 quiet norandmaps mitigations=off net.ifnames=0 panic=-1"
    qemu = [
        *("qemu-system-x86_64", "-accel", "tcg,tb-size=1024", "-smp", "1", "-m", "3G"),
        # The guest's clock counts instructions. So a busy machine makes no daemon time out, and
        # restarts follow each other closely enough to meet systemd's limit on them.
        *("-icount", "shift=0,sleep=on", "-rtc", "clock=vm"),
        *("-nodefaults", "-display", "none", "-no-reboot", "-serial", f"file:{folder}/console"),
        *("-kernel", kernel, "-initrd", initrd, "-append", boot, "-device", "virtio-rng-pci"),
        *("-drive", f"file={folder}/disk,format=raw,if=virtio,cache=unsafe"),
        *("-nic", f"user,model=virtio-net-pci,restrict=on,hostfwd=tcp:127.0.0.1:{port}-:22"),
    ]
    settings = ["StrictHostKeyChecking=no", "UserKnownHostsFile=/dev/null", "LogLevel=ERROR"]
    settings += ["BatchMode=yes", "IdentitiesOnly=yes", "KexAlgorithms=curve25519-sha256"]
    ssh = ["ssh", "-F", "none", "-i", f"{folder}/key", "-p", str(port), "root@127.0.0.1"]
    ssh += [f"-o{one}" for one in settings]
    # QEMU ends with this process, however that ends.
    with subprocess.Popen(["setpriv", "--pdeathsig=KILL", *qemu], stdin=subprocess.DEVNULL) as vm:
        try:
            end, probe = time.monotonic() + _BOOT_SECONDS, [*ssh, "-noConnectTimeout=30", "true"]
            while subprocess.run(probe, stderr=subprocess.DEVNULL).returncode:
                if vm.poll() is not None or time.monotonic() > end:
                    console = (folder / "console").read_text(errors="replace")
                    sys.exit(f"run-tests: the guest did not boot\n{console[-3000:]}")
                time.sleep(1)
            yield ssh
        finally:
            vm.kill()


def run_part(ssh, part, is_whole, for_pytest):
    chosen = [] if is_whole else ["-k", " or ".join(part.usual.split())]
    # These plugins take long to load, and the suites need none of them.
    unused = [f"-pno:{one}" for one in ("cacheprovider", "hypothesispytest", "typeguard", "xdist")]
    arguments = shlex.join([*unused, *part.suites, *chosen, *for_pytest])
    units = part.units.split()
    others = {unit for one in _PARTS.values() for unit in one.units.split()}.difference(units)
    script = f"""
        systemctl stop {" ".join(others)} && systemctl start basic.target {part.units} &&
        cd {_CHECKOUT} && PBSRESET_TEST_TIME_FACTOR={_TIME_FACTOR} \
        /opt/venv/bin/python -u -m pytest -v --systemd {part.options} {arguments}
    """
    return subprocess.run([*ssh, script], stdin=subprocess.DEVNULL).returncode


def main():
    options, for_pytest = parse()
    os.environ["PATH"] += ":/usr/sbin:/sbin"
    if os.geteuid():
        sys.exit("run-tests: making the guest's disk needs root")
    if missing := [package for tool, package in _TOOLS.items() if not shutil.which(tool)]:
        sys.exit(f"run-tests: the guest needs: apt install {' '.join(missing)}")
    os.umask(0o022)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("run-tests: interrupted"))
    tree, results = installed_tree(), {}
    with tempfile.TemporaryDirectory(prefix="run-", dir=_CACHE) as name:
        make_disk(tree, Path(name))
        with booted(tree, Path(name)) as ssh:
            if options.shell:
                print("Another shell:", shlex.join(ssh), flush=True)
                return subprocess.run(ssh).returncode
            for part in options.part or _PARTS:
                began = time.monotonic()
                results[part] = run_part(ssh, _PARTS[part], options.all, for_pytest)
                verdict = "FAILED" if results[part] else "passed"
                print(f"{part}: {verdict} in {time.monotonic() - began:.0f} s", flush=True)
    return int(any(results.values()))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except subprocess.CalledProcessError as error:
        sys.exit(f"run-tests: {error.cmd[0]} exited with {error.returncode}")

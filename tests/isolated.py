"""Runs the tests against a real scheduler on throw-away hosts: `./run-tests --isolated NAME`."""

import argparse
import os
import sys
from pathlib import Path

from pbsreset import PbsResetError
from pbsreset.plugin import SchedulerContext
from pbsreset.plugin.model import Request
from pbsreset.private import choice
from pbsreset.testing import IsolatedHost
from tests.labs import shape_of

_DOCKERS_CAPABILITIES = (
    "-all,+chown,+dac_override,+fowner,+fsetid,+kill,+setgid,+setuid,+setpcap,+net_bind_service,"
    "+net_raw,+sys_chroot,+mknod,+audit_write,+setfcap"
)
# The folders that are given must let the users through. Root's login scripts would slow each ssh.
_PREPARE = """
for user in alice bob; do id $user >/dev/null 2>&1 || useradd --create-home $user; done
usermod --shell /bin/sh root >/dev/null 2>&1
chmod o+x "$@"
"""
# What the machine writes meanwhile shows through on a host, and tests that look for leftovers would
# take it for theirs. So each temporary folder is replaced by one with only the entries given.
_TEMPORARY_FOLDERS = (Path("/tmp"), Path("/var/tmp"))
_REPLACE_FOLDER = """
folder=$1 new=$(mktemp -d -p /run); shift
mount -t tmpfs tmpfs $new
for name; do mkdir "$new/$name"; mount --rbind "$folder/$name" "$new/$name"; done
mount --move $new $folder
"""


def parse():
    parser = argparse.ArgumentParser(
        "./run-tests --isolated", epilog="Other arguments go to pytest.", allow_abbrev=False
    )
    add = parser.add_argument
    add("scheduler", help="its name; or 'list', to name those that are installed")
    add("--hosts", type=int, default=0, help="how many more execution hosts")
    add("--docker", action="store_true", help="as --private, under Docker's default capabilities")
    return parser.parse_known_args()


def run(options, for_pytest):
    pytest = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "--real", options.scheduler]
    if options.docker:
        pytest = ["setpriv", f"--bounding-set={_DOCKERS_CAPABILITIES}", *pytest, "--private"]
    needed = [Path.cwd(), Path(sys.executable), Path(sys.executable).resolve()]
    # The current folder is the machine's own, so nothing in it is changed.
    above = {one for path in needed for one in path.parents if not one.is_relative_to(Path.cwd())}
    os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}:/usr/sbin:/sbin"
    os.environ.pop("TMPDIR", None)
    in_use = [*needed, *filter(Path.is_dir, map(Path, os.get_exec_path()))]
    in_use = {one for path in in_use for one in (path, *path.parents)}
    with IsolatedHost(hosts=options.hosts) as host:
        for name in host.names:
            for folder in _TEMPORARY_FOLDERS:
                kept = [path.name for path in in_use if path.parent == folder]
                host.run(["sh", "-ec", _REPLACE_FOLDER, "sh", folder, *kept], on=name, check=True)
            host.run(["sh", "-c", _PREPARE, "sh", *above], on=name, check=True)
        if "--private" not in [*pytest, *for_pytest]:
            shape = shape_of(options.scheduler, "--cluster" in for_pytest)
            is_stock = "--stock-timing" in for_pytest
            host.start_scheduler(options.scheduler, stock_timing=is_stock, **shape)
        host.environment["PBSRESET_TEST_HOSTS"] = ",".join(host.names[1:])
        return host.run([*pytest, *for_pytest]).returncode


if __name__ == "__main__":
    options, for_pytest = parse()
    if options.scheduler == "list":
        print(*choice.installed(SchedulerContext(Request()))[0])
        sys.exit()
    try:
        sys.exit(run(options, for_pytest))
    except PbsResetError as error:
        sys.exit(f"run-tests: {error}")

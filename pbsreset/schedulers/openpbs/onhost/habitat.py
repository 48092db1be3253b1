"""Builds a new PBS_HOME on this host, through OpenPBS's own script for that, habitat."""

import os
import shutil
import time
from typing import Dict, Optional

from pbsreset.schedulers.openpbs.onhost import as_installed, conf
from pbsreset.schedulers.openpbs.onhost.layout import PbsLayout
from pbsreset.toolkit.onhost import daemon_control, files, home, killing, processes
from pbsreset.toolkit.onhost.census import Census
from pbsreset.toolkit.onhost.marks import Mark

_MOM_PARTS = "aux checkpoint mom_logs mom_priv pbs_environment spool undelivered"
_BUILDING = "PBSRESET_BUILDING"


def interrupt(layout: PbsLayout, seconds: float) -> None:
    """Kill a habitat that an interrupted wipe has left running."""
    killing.kill_jobs([Mark("habitat", "", [f"{_BUILDING}={layout.home}"])], seconds)


def rebuild(layout: PbsLayout, datastore_user: Optional[str], seconds: float) -> None:
    home.clear(layout)
    environment = {**layout.environment, _BUILDING: layout.home}
    # Add the system's folders: the caller's PATH may lack the programs that habitat runs.
    environment["PATH"] = os.pathsep.join([*os.get_exec_path(environment), os.defpath.lstrip(":")])
    if datastore_user:
        environment["PBS_DATA_SERVICE_USER"] = datastore_user
    habitat = {"habitat": [f"{layout.conf.exec_dir}/libexec/pbs_habitat"]}
    began = time.monotonic()
    _make_folders(layout, environment, seconds)
    try:
        daemon_control.launch(habitat, environment, seconds)
    except OSError:
        # Run it again if it removed the datastore: on a busy host it uses PostgreSQL too soon.
        seconds -= time.monotonic() - began
        if seconds <= 0 or os.path.exists(f"{layout.home}/datastore"):
            raise
        daemon_control.stop(layout, None, seconds)
        daemon_control.launch(habitat, environment, seconds)
    # Wait for the end of the server that habitat started in order to make the default queue.
    processes.wait_for(
        lambda: not Census(layout).members("pbs_server"), seconds, lambda: "habitat's server"
    )
    furnish_mom_home(layout, seconds)
    if layout.conf.starts("MOM"):
        with open(f"{layout.mom_home}/mom_priv/config", "a") as config:
            config.write(as_installed.system_uid_line())


def _make_folders(layout: PbsLayout, environment: Dict[str, str], seconds: float) -> None:
    """Habitat has this done only if the home is empty, and one that holds the old home is not."""
    programs = layout.conf.exec_dir
    script = f"{programs}/libexec/pbs_postinstall"
    if files.names(layout.home) and os.path.exists(script):
        part = "server" if os.path.exists(f"{programs}/sbin/pbs_server") else "execution"
        words = [script, part, conf.version(layout.conf), programs, layout.home, "", "sameconf"]
        command = ["/bin/sh", "-c", 'umask 022; exec "$@"', "sh", *words]
        daemon_control.launch({"pbs_postinstall": command}, environment, seconds)


def furnish_mom_home(layout: PbsLayout, seconds: float) -> None:
    """Copy the MoM's folders to PBS_MOM_HOME, of which habitat knows nothing."""
    if layout.mom_home != layout.home:
        parts = [f"{layout.home}/{part}" for part in _MOM_PARTS.split()]
        copy = [shutil.which("cp") or "/bin/cp", "-a", "--", *parts, layout.mom_home]
        daemon_control.launch({"cp": copy}, layout.environment, seconds)

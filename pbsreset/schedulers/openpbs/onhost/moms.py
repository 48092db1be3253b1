"""Acts on all of this host's MoMs."""

from typing import List

from pbsreset.schedulers.openpbs.onhost import further_moms
from pbsreset.schedulers.openpbs.onhost.layout import PbsLayout
from pbsreset.toolkit.onhost import daemon_control


def running(layout: PbsLayout) -> List[str]:
    return [name for name in daemon_control.running(layout) if name.startswith("pbs_mom")]


def start_further(layout: PbsLayout, ports: List[str], seconds: float) -> List[str]:
    """Start those with these ports that are dead, and name them."""
    dead = [
        further_moms.PREFIX + home
        for home, settings in further_moms.find(layout.conf, ()).items()
        if further_moms.port(settings) in ports and not further_moms.is_running(home)
    ]
    if dead:
        daemon_control.start(layout, dead, seconds)
    return dead


def discard_jobs(layout: PbsLayout) -> None:
    layout.discard_jobs()

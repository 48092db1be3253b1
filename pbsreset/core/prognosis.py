"""Says what a plain reset would do about an unhealthy installation."""

from pbsreset.core import guards
from pbsreset.core.installation import OpenInstallation
from pbsreset.core.routing import Auto, first_route
from pbsreset.errors import PbsResetError
from pbsreset.plugin.strategy import ObservedSituation
from pbsreset.results import Status


def remedy(installation: OpenInstallation, found: Status) -> str:
    """Plan from what `status` has seen, so that a server that hangs is not waited for again."""
    site, context = installation.site, installation.context
    situation = ObservedSituation(
        request=context.request,
        scheduler=installation.name,
        site=site,
        capabilities=installation.capabilities,
        workload=found.workload,
        job_processes=found.job_processes,
        problems=found.problems,
        uninspected_hosts=tuple(found.uninspected_hosts),
    )
    try:
        steps = first_route(installation, situation, Auto()).steps()
        guards.check_privilege(site, context.request)
        guards.check_not_production(site, context.request, context.hosts.others)
    except PbsResetError as refusal:
        return f"`pbsreset` would be refused: {refusal}"
    if not steps:
        return "`pbsreset` would only take note of this, after which it no longer counts"
    return f"`pbsreset` would keep the configuration, and {'; '.join(step.name for step in steps)}"

"""What a person is shown before being asked whether to go on."""

from pbsreset.core.installation import has_full_disk
from pbsreset.core.route import Route
from pbsreset.plugin.model import EndState
from pbsreset.results import counted

_MOST_DIFFERENCES_SHOWN = 20


def consequences(route: Route) -> str:
    situation, request = route.situation, route.situation.request
    home = f"the contents of {situation.site.home}; logs go to {route.archive.path}"
    lost = [str(situation.workload or "all jobs (the server cannot say how many)")]
    lost.append(counted(situation.job_processes, "job process"))
    if request.end_state is not EndState.EMPTY:
        target = f"baseline {request.baseline}" if request.baseline else "the defaults"
        lost += [
            f"all configuration that differs from {target}",
            *situation.drift[:_MOST_DIFFERENCES_SHOWN],
        ]
    if route.plan.cold:
        lost.append(home)
    if has_full_disk(situation.problems):
        lost.append("the jobs' spooled output, since the disk is full")
    for plan in route.fallbacks:
        loss = home if plan.cold else "the same, by force"
        lost.append(f"if it has to fall back to {plan.strategy or route.strategy}: {loss}")
    whose = f", for user {request.user}" if request.user else ""
    heading = f"{route.strategy} on {situation.site.server}{whose} will destroy:"
    return "\n  ".join([heading, *lost])

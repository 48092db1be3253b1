"""Records how this host's daemons run, and works out how to start each of them the same way."""

import os
import resource
from functools import lru_cache
from typing import Any, Callable, Dict, Iterable, List, Mapping, NamedTuple, Optional, Sequence

from pbsreset.toolkit.onhost import (
    attributes,
    cgroups,
    prerequisites,
    private_tags,
    processes,
    procfs,
    service_managers,
    short_pauses,
    systemd,
)
from pbsreset.toolkit.onhost.census import Census
from pbsreset.toolkit.onhost.layout import Layout, Startup, startup_from_json
from pbsreset.toolkit.onhost.processes import Process
from pbsreset.toolkit.onhost.service_managers import Invocation, Service

# What systemd gives a service. Its own limit is so high that a daemon may never finish starting.
_OPEN_FILES_UNDER_SYSTEMD = (1024, 524288)


class Observation(NamedTuple):
    startups: Dict[str, Startup]
    objections: List[str]
    """Why one of them could not be started again as it is."""


class Launch(NamedTuple):
    command: Sequence[str]
    environment: Dict[str, str]
    prepare: Optional[Callable[[], None]] = None
    """Called in the child, before the command."""
    folder: str = "/"


class Start(NamedTuple):
    """Either a launch or a service."""

    launch: Optional[Launch]
    service: Optional[Service]
    differences: List[str]
    """How it will differ from before."""
    options: Sequence[str] = ()
    """What a unit is to add to its command, for this start only."""


def observe(
    layout: Layout,
    names: Optional[Sequence[str]],
    sparing: bool = False,
    census: Optional[Census] = None,
) -> Observation:
    """Record how these daemons, or all, run. Skip those that another daemon starts.

    `sparing` says that some jobs must outlive the restart. A fresh `census` saves a scan.
    """
    census, found = census or Census(layout), Observation({}, [])
    for name in _independent(layout, census):
        main = census.main(name)
        try:
            seen = main and _read(layout, census, main)
            if seen and not seen.service:
                layout.options_again(name, seen.options)
        except OSError as error:
            if names is None or name in names:
                found.objections.append(f"{name}: {error}")
            continue
        if main and seen and (seen.service or names is None or name in names):
            found.startups[name] = seen
            dependence = prerequisites.keeps_container_alive(main, census)
            if dependence:
                found.objections.append(f"{name}: {dependence}")
            elif not seen.service:
                found.objections.extend(_shortfalls(name, seen))
    stopped = _with_only(found.startups, names)
    for name, seen in found.startups.items():
        # Only an init script's unit can stay up without one of its daemons.
        may_matter = (names is None or name in names) and (sparing or seen.service not in stopped)
        unit = service_managers.unit(seen.service) if may_matter else None
        if unit and (seen.service not in stopped or _is_kept_up_by_jobs(layout, unit)):
            found.objections.extend(_shortfalls(name, seen))
        elif unit and _would_end_jobs(layout, unit):
            found.objections.append(
                f"{name}: a stop of {unit.name} would end the jobs that are to stay; "
                "reset all jobs, or wait for those to end"
            )
    return found


def _init_scripts(layout: Layout) -> List[str]:
    """Those that start all daemons. One that has a daemon's name starts only that."""
    return [name for name in layout.start_scripts if name not in layout.process_names]


def _any_job_among(layout: Layout, pids: Iterable[int]) -> bool:
    environments = map(processes.raw_environment, pids)
    return any(processes.variable(one, layout.job_variable) is not None for one in environments)


def _is_kept_up_by_jobs(layout: Layout, unit: systemd.Unit) -> bool:
    """An init script's unit has no main process, and is active for as long as it has any."""
    return unit.runs(_init_scripts(layout)) and _any_job_among(layout, cgroups.members(unit.cgroup))


def _would_end_jobs(layout: Layout, unit: systemd.Unit) -> bool:
    if unit.runs(_init_scripts(layout)):
        # The script starts its daemons as at boot, and they give up the jobs that they find.
        return _any_job_among(layout, procfs.pids())
    return unit.kills_all and _any_job_among(layout, cgroups.members(unit.cgroup))


def recall(layout: Layout, startups: Mapping[str, Sequence[Any]]) -> Layout:
    """Give the layout the journal's record of what `observe` found."""
    layout.startups = {name: startup_from_json(row) for name, row in startups.items()}
    return layout


def services(layout: Layout, names: Optional[Sequence[str]], sparing: bool) -> List[Service]:
    """The services to stop with these daemons."""
    found = []
    for service in _with_only(layout.startups, names):
        unit = service_managers.unit(service) if sparing else None
        if not (unit and _is_kept_up_by_jobs(layout, unit)):
            found.append(service)
    return found


def _with_only(startups: Mapping[str, Startup], names: Optional[Sequence[str]]) -> List[Service]:
    """The services of these daemons, except any that also runs other daemons."""
    owned = {name: one.service for name, one in startups.items() if one.service}
    staying = [str(owned[name]) for name in owned if names is not None and name not in names]
    return list({str(one): one for one in owned.values() if str(one) not in staying}.values())


def plan(layout: Layout, census: Census, name: str) -> Start:
    daemon, before = layout.daemon(name), layout.startups.get(name)
    as_user = processes.switch_to(layout.user)
    if daemon.parent:
        return Start(Launch(daemon.command, layout.environment, as_user), None, [])
    model = before or _sibling(layout, census)
    service = before.service if before else _service_of_dead(layout, census, name, model)
    joined = _cgroups_to_join(layout, service)
    if service and not joined and service_managers.is_up(service) is not None:
        needs_recovery = not before and service.manager == systemd.NAME
        return Start(None, service, [], daemon.recovery_options if needs_recovery else ())
    lacking = attributes.shortfalls(before.attributes) if before else _sibling_lacks(layout, census)
    differences = [f"{name}: {line}" for line in lacking]
    if model:
        differences += [f"{name}: {line}" for line in attributes.core_shortfall(model.attributes)]
    inherited = model and model.environment
    if before and inherited is None:
        sibling = _sibling(layout, census)
        inherited = sibling and sibling.environment
        substitute = "a standard one" if inherited is None else "another daemon's"
        differences.append(f"{name}: its environment was hidden, so it has {substitute}")
    if inherited and not (before and before.environment):
        inherited = short_pauses.without_library(inherited)
    environment = layout.environment if inherited is None else layout.environment_again(inherited)
    identity = before.identity if before and not daemon.changes_user else None
    set_attributes = attributes.setter(
        model.attributes if model else _default_attributes(layout), identity
    )

    def prepare() -> None:
        cgroups.enter(joined)
        set_attributes()
        if as_user and not identity:
            as_user()

    command = [*daemon.command, *(layout.options_again(name, before.options) if before else [])]
    # Start it in the same folder as before, since an option may hold a relative path.
    folder = environment.get("PWD", "/")
    folder = folder if os.path.isdir(folder) and os.access(folder, os.X_OK) else "/"
    return Start(Launch(command, environment, prepare, folder), None, differences)


def _cgroups_to_join(layout: Layout, service: Optional[Service]) -> List[str]:
    """Those of an init script's unit that still has processes, in which we start the daemon.

    Such a unit ignores a start, and its restart would end the other daemons and the jobs. Its
    reload would start the daemon without its options, such as the one to keep running jobs.
    """
    unit = service_managers.unit(service) if _init_scripts(layout) else None
    if unit and unit.runs(_init_scripts(layout)) and unit.is_up() and cgroups.members(unit.cgroup):
        return cgroups.folders([unit.cgroup])
    return []


def _independent(layout: Layout, census: Census) -> List[str]:
    daemons = {name: layout.daemon(name) for name in census.names()}
    return [name for name, one in daemons.items() if one.command and not one.parent]


def _read(layout: Layout, census: Census, main: Process) -> Optional[Startup]:
    """None if it ends meanwhile."""
    inherited, identity = attributes.read(main.pid), attributes.identity(main.pid)
    words, environment = processes.arguments(main.pid), processes.environment(main.pid)
    service = service_managers.service_of_running(main, census.everyone, layout.start_scripts)
    if not (inherited and identity and processes.is_alive(main)):
        return None
    # Keep the arguments only if they follow the daemon's name, not an interpreter or a title.
    is_its_own = bool(words) and os.path.basename(words[0]).startswith(main.name)
    return Startup(inherited, identity, words[1:] if is_its_own else [], environment, service)


def _shortfalls(name: str, before: Startup) -> List[str]:
    return [f"{name}: {line}" for line in attributes.shortfalls(before.attributes)]


# A host's many slurmds are planned from one census, and need these two answers only once.
@lru_cache(maxsize=1)
def _sibling_lacks(layout: Layout, census: Census) -> List[str]:
    sibling = _sibling(layout, census)
    return attributes.shortfalls(sibling.attributes) if sibling else []


@lru_cache(maxsize=1)
def _sibling(layout: Layout, census: Census) -> Optional[Startup]:
    """Another daemon's start-up, to copy for a dead one: one script usually starts them all."""
    known = {name: one for name, one in layout.startups.items() if layout.daemon(name).is_model}
    for name in _independent(layout, census):
        main = census.main(name) if layout.daemon(name).is_model else None
        try:
            seen = main and name not in known and _read(layout, census, main)
        except OSError:
            continue
        if seen:
            known[name] = seen
    return min(known.values(), key=lambda one: one.environment is None, default=None)


def _service_of_dead(
    layout: Layout, census: Census, name: str, sibling: Optional[Startup]
) -> Optional[Service]:
    def is_ours(invocation: Invocation) -> bool:
        return layout.is_started_by(name, invocation)

    daemon, by_hand = layout.daemon(name), bool(sibling and not sibling.service)
    program = daemon.program or daemon.command[0]
    return service_managers.program_of_dead(
        program, census.everyone, is_ours
    ) or service_managers.unit_of_dead(program, _init_scripts(layout), is_ours, by_hand)


def _default_attributes(layout: Layout) -> attributes.ProcessAttributes:
    """With no daemon to copy, use the attributes of process 1, as a boot script would."""
    first = attributes.read(1) or attributes.read(os.getpid())
    assert first
    limits = list(first.limits)
    if systemd.is_init():
        limits[resource.RLIMIT_NOFILE] = ("max open files", *_OPEN_FILES_UNDER_SYSTEMD)
    tag = private_tags.tag_of(layout.homes[0].path) if layout.homes else None
    name, _, most = limits[procfs.RLIMIT_LOCKS]
    if tag and most == resource.RLIM_INFINITY:
        limits[procfs.RLIMIT_LOCKS] = (name, tag, most)
    return first._replace(limits=limits, umask=0o022, oom_score=0)

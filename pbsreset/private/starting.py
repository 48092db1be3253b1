"""Starts a private scheduler in a new folder. It changes the environment, so it runs in a fork."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pbsreset
from pbsreset.api import export_and_list_secrets
from pbsreset.core import baseline_files, enclosing, registry
from pbsreset.core.installation import OpenInstallation, opened
from pbsreset.errors import Message, Option, Refused
from pbsreset.plugin import PrivatePlace, PrivateSetup, SchedulerContext
from pbsreset.plugin.model import ISOLATION_MARKER, Request
from pbsreset.plugin.private import ExplainsFailures, LeadsClients, SetsCpus
from pbsreset.plugin.sites import CopiesSites, SiteCopy
from pbsreset.private import choice, clients, firewall, folders, login, ports, timing
from pbsreset.toolkit.onhost.processes import user_name

HELPER_VARIABLE = "PBSRESET_KEEPER"
"""Names the folder in the environment of the programs that set it up."""
BASELINE = "private"
"""The name under which a baseline from a file is known to the private scheduler."""
# Daemons that have been started are healthy long before this, or never.
_HEALTHY_SECONDS = 90.0


def place_of(folder: Path, record: Mapping[str, Any]) -> PrivatePlace:
    return PrivatePlace(
        # A subfolder, since a reset locks the folder above the home, and the keeper its own.
        folder=folder / "site",
        ports=tuple(record["ports"]),
        first_job_number=ports.first_job_number(record["ports"]),
        templates=folders.part("templates"),
        hosts=tuple(record["standard_hosts"]),
        owner=user_name(record["for_user"][0] if record.get("for_user") else 0),
        is_firewalled=record.get("is_firewalled", False),
        **record.get("shape", {}),
    )


def aim_at(record: Mapping[str, Any]) -> None:
    environment = enclosing.aimed_environment(record, os.environ)
    os.environ.clear()
    os.environ.update(environment)


@contextmanager
def opened_private(
    place: PrivatePlace, seconds: float, archive_dir: Path | None = None
) -> Iterator[OpenInstallation]:
    """Refuses if the plugin, for want of the private scheduler's files, found the machine's."""
    with opened(Request(timeout=seconds, archive_dir=archive_dir)) as installation:
        home = installation.site.home.resolve()
        if not (os.path.exists(ISOLATION_MARKER) if place.hosts else place.folder in home.parents):
            raise Refused(f"{home} is not the private scheduler's home")
        yield installation


def start(folder: folders.Folder, order: Mapping[str, Any]) -> dict[str, Any]:
    context = SchedulerContext(Request(timeout=order["timeout"]))
    name, setup = choice.choose(order["scheduler"], context)
    hosts = order.get("hosts", [])
    if hosts and not os.path.exists(ISOLATION_MARKER):
        raise Refused("only on an isolated host may a scheduler take the standard places")
    if hosts[1:] and not setup.has_standard_places:
        raise Refused(f"a private {name} cannot have other execution hosts; drop --hosts")
    for option in order["shape"].keys() - getattr(setup, "shape_options", ["cpus"]):
        raise Refused(Message(f"a private {name} does not take ", Option(option)))
    if order["ssh"]:
        login.find_programs()
    baseline = _baseline_file(folder.path, name, order)
    copy = None
    if baseline and isinstance(setup, CopiesSites):
        exported = baseline_files.as_typed(baseline, name, context.hosts.here)
        with _blaming(order):
            copy = setup.copy_of(baseline, exported, order["shape"])
        order = {**order, "shape": copy.shape}

    place = _make_place(folder, order, hosts if setup.has_standard_places else [])
    aim = _aim(name, setup, place)
    ssh = login.Login.beside(folder.path, place.ports[-1])
    if order["ssh"]:
        aim["environment"] |= ssh.variables()
    # From here on there may be daemons, and the record tells the next run how to stop them.
    folder.write(**aim, archive_dir=order["archive_dir"])
    if hosts:
        Path(ISOLATION_MARKER).write_text(str(folder.path))
    aim_at(aim)
    os.environ[HELPER_VARIABLE] = str(folder.path)
    speed = timing.choose(folder.path, name, setup, order["stock_timing"])
    setup.start(place)
    if not place.is_execution_host:
        with opened_private(place, _left(context)):
            pass
        _configure(setup, order, baseline, context, copy, place)
        if order["ssh"]:
            _start_login(folder, ssh, aim["environment"], order, context)
    own_files = setup.standard_files(place) if isinstance(setup, LeadsClients) else {}
    links = clients.link_standard_files(folder.path / "standard", own_files)
    folder.write(standard_files=links)
    return {
        **aim,
        "standard_files": links,
        "folder": str(place.folder),
        "timing": speed,
        "warnings": context.warnings,
    }


def _make_place(
    folder: folders.Folder, order: Mapping[str, Any], standard_hosts: list[str]
) -> PrivatePlace:
    block = ports.reserve(folder, len(order["shape"].get("nodes", ())), order["ssh"])
    folder.write(shape=order["shape"], standard_hosts=standard_hosts, for_user=order["for_user"])
    # An isolated host needs no firewall, since it reaches only its fellows.
    if not order.get("hosts"):
        # Record it first, so that a start that is killed here leaves no rule behind.
        folder.write(is_firewalled=True)
        folder.write(is_firewalled=firewall.close_ports(block))
    place = place_of(folder.path, enclosing.read_record(folder.path))
    place.folder.mkdir()
    return place


def _aim(name: str, setup: PrivateSetup, place: PrivatePlace) -> dict[str, Any]:
    """The part of the record that leads to this scheduler. Also writes its commands' wrappers."""
    environment = {
        **setup.environment(place),
        registry.SCHEDULER_VARIABLE: name,
        enclosing.FOLDER_VARIABLE: "" if place.hosts else str(place.folder),
    }
    dropped = [*setup.variables, "PBSRESET_STATE_DIR", *login.VARIABLES]
    aim = {"scheduler": name, "environment": environment, "dropped": dropped}
    if not place.hosts:
        wrappers = place.folder.with_name(enclosing.COMMANDS_FOLDER)
        path = os.pathsep.join(os.get_exec_path({**os.environ, **environment}))
        commands = setup.commands if isinstance(setup, LeadsClients) else ()
        failing = setup.failing_commands(place) if isinstance(setup, ExplainsFailures) else {}
        clients.write_wrappers(wrappers, commands, path, enclosing.client_variables(aim), failing)
        environment["PATH"] = f"{wrappers}{os.pathsep}{path}"
    return aim


def _configure(
    setup: PrivateSetup,
    order: Mapping[str, Any],
    file: Path | None,
    context: SchedulerContext,
    copy: SiteCopy | None,
    place: PrivatePlace,
) -> None:
    server = pbsreset.wait(timeout=min(_left(context), _HEALTHY_SECONDS)).server
    name = order["baseline_name"] or BASELINE
    if file and copy:
        with _blaming(order):
            made = copy.baseline(place)
        with opened_private(place, _left(context)) as installation:
            baseline_files.import_made(installation, name, file, made)
        for note in copy.notes():
            context.warn(f"the copy of {_source(order)} {note}")
    elif file:
        pbsreset.import_baseline(name, file, timeout=_left(context))
    if file:
        pbsreset.reset(baseline=name, server=server, timeout=_left(context))
    if "cpus" in order["shape"] and isinstance(setup, SetsCpus):
        setup.set_cpus(order["shape"]["cpus"])
        if file:
            pbsreset.wait(timeout=min(_left(context), _HEALTHY_SECONDS))
            pbsreset.save_baseline(name, cold_copy=False, timeout=_left(context))


def _start_login(
    folder: folders.Folder,
    ssh: login.Login,
    environment: Mapping[str, str],
    order: Mapping[str, Any],
    context: SchedulerContext,
) -> None:
    uid = order["for_user"][0] if order["for_user"] else 0
    # Mark logins as helpers, so that whatever they leave running is killed with the scheduler.
    variables = {**environment, HELPER_VARIABLE: str(folder.path)}
    wrappers = folder.path / enclosing.COMMANDS_FOLDER
    sshd = login.start(ssh, uid, variables, wrappers, context.deadline)
    folder.write(sshd=[sshd.pid, sshd.started])


def _source(order: Mapping[str, Any]) -> str:
    return str(order["baseline_file"] or f"baseline {order['baseline_name']}")


@contextmanager
def _blaming(order: Mapping[str, Any]) -> Iterator[None]:
    try:
        yield
    except (Refused, OSError) as error:
        raise Refused(f"cannot copy {_source(order)}: {error}") from None


def _left(context: SchedulerContext) -> float:
    if not (seconds := context.deadline.remaining()):
        raise context.deadline.expired("the private scheduler to start")
    return seconds


def _baseline_file(folder: Path, scheduler: str, order: Mapping[str, Any]) -> Path | None:
    """The baseline file to start from. A named baseline is exported to one.

    Call this before `aim_at`, since the name refers to a baseline of the machine's scheduler.
    """
    if order["baseline_file"]:
        return Path(order["baseline_file"])
    if order["baseline_name"]:
        file = folder / "baseline"
        export_and_list_secrets(order["baseline_name"], file, for_private=True, scheduler=scheduler)
        return file
    return None

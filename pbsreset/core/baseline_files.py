"""Exports a saved baseline to a file, and imports a file as a baseline."""

from __future__ import annotations

import os
import re
import socket
import stat
import tempfile
from functools import partial
from pathlib import Path

from pbsreset.baselines import secrecy, syntax
from pbsreset.baselines.placeholders import Placeholders, short_name
from pbsreset.baselines.syntax import BadLine, Entry, Section
from pbsreset.baselines.translation import Translation
from pbsreset.core import inspection
from pbsreset.core.installation import OpenInstallation
from pbsreset.errors import Refused
from pbsreset.plugin.model import Configuration
from pbsreset.plugin.portability import Portability, Portable
from pbsreset.plugin.scheduler import Configure
from pbsreset.plugin.sites import Typed
from pbsreset.spelling import hint
from pbsreset.storage import resolved
from pbsreset.toolkit import machine
from pbsreset.toolkit.configuration import title_of

# Several times the largest hook that a scheduler ships, which has 300 kB.
_LARGEST_MB = 2
_LARGEST_BYTES = _LARGEST_MB << 20
_TITLE = "# A baseline for pbsreset. Load it with: pbsreset baseline import NAME FILE\n"
# A scheduler's own configuration file has neither this line nor a heading.
_BASELINE_LINE = re.compile(rb"(?im)^(?:[^\w\n#]*format\s*=|[ \t]*\[)")
# These stand in for the folders of a private scheduler that has not started yet.
_ANY_HOME = {"home": "/pbsreset-home", "second_home": "/pbsreset-second-home"}
_OTHER_HOST = re.compile(r"host\d+")


def export(
    installation: OpenInstallation, name: str, file: Path, for_private: bool = False
) -> list[str]:
    """Write the file, and return the titles of its secret parts.

    If it has any, only its owner may read it.
    """
    with inspection.configurable(installation) as scheduler:
        baseline = installation.baselines.load(name)
        # Number them from 2: the first host is this one.
        others = {f"host{number}": host for number, host in enumerate(baseline.other_hosts, 2)}
        installation.context.hosts.include(baseline.other_hosts)
        translation = _translation(installation, scheduler, others)
        configuration = baseline.configuration
        secrets = translation.secrets_in(configuration)
        if for_private:
            # A private scheduler has folders of its own, which need not be closed like the site's.
            configuration = secrecy.with_closed_modes(configuration, secrets)
        sections = translation.to_sections(configuration)
    head = {"format": syntax.FORMAT, "scheduler": installation.name, **others}
    sections.insert(0, Section("", {key: Entry(value) for key, value in head.items()}))
    content = (_TITLE + syntax.render(sections)).encode()
    if len(content) > _LARGEST_BYTES:
        raise Refused(f"baseline {name} takes over {_LARGEST_MB} MB, the most that a file may have")
    target = resolved(file)  # Refuses another user's link.
    try:
        if secrets and (file.is_file() or not file.exists()):
            _write_for_owner(target if file.is_symlink() else file, content)
        else:
            file.write_bytes(content)
    except OSError as error:
        raise Refused(f"cannot write {file}: {error.strerror}") from None
    return list(map(title_of, secrets))


def _write_for_owner(file: Path, content: bytes) -> None:
    """Replace a file that is there: it may be another user's, or be open in another's process."""
    descriptor, draft = tempfile.mkstemp(dir=file.parent, prefix=".pbsreset-")
    try:
        with open(descriptor, "wb") as opened:
            opened.write(content)
        os.replace(draft, file)
    finally:
        Path(draft).unlink(missing_ok=True)


def import_(installation: OpenInstallation, name: str, file: Path) -> bool:
    """Returns whether it replaced a baseline."""
    try:
        return _import(installation, name, file, syntax.parse(_content(file)))
    except BadLine as mistake:
        raise Refused(f"{file}, {mistake}") from None


def _import(installation: OpenInstallation, name: str, file: Path, parsed: list[Section]) -> bool:
    head, *sections = parsed
    named = _other_hosts(head, installation.name)
    if named and installation.site.has_private_home:
        host, line = next(iter(named.values()))
        raise BadLine(line, f"a private scheduler has no other host, such as {host}")
    with inspection.configurable(installation) as scheduler:
        others = _matched(named, installation.find_hosts())
        hosts = installation.find_hosts(also=list(others.values()))
        translation = _translation(installation, scheduler, others, file.parent)
        here, unseen = installation.context.hosts.here, installation.context.hosts.uninspected
        is_public = bool(file.stat().st_mode & stat.S_IROTH)
        wanted = translation.to_configuration(sections, [here, *hosts], unseen, is_public)
        if not wanted:
            raise BadLine(head.line, "there is no section, so nothing would be left to run")
        replaces = name in installation.baselines.names()
        installation.baselines.save(name, None, wanted, hosts)
        return replaces


def as_typed(file: Path, scheduler: str, here: str) -> Typed | None:
    """A file's sections, with no installation to fit them to. None if it is no baseline file."""
    content = _content(file)
    if not _BASELINE_LINE.search(content.replace(b"\0", b"")):
        return None
    try:
        head, *sections = syntax.parse(content)
        others = {key: str(one.value) for key, one in _other_hosts(head, scheduler).items()}
        placeholders = Placeholders({"host": here, **others}, {}, _ANY_HOME)
        text_at = partial(_text_at, file.parent)
        return Translation(Portability(), placeholders, {}, text_at=text_at).as_typed(sections)
    except BadLine as mistake:
        raise Refused(f"{file}, {mistake}") from None


def import_made(installation: OpenInstallation, name: str, file: Path, made: Configuration) -> None:
    """Import sections that a plugin has made from this file, or from `as_typed` of it."""
    hide = Placeholders({}, {}, _ANY_HOME).hide
    sections = [
        Section(section, {key: Entry(hide(value, None)) for key, value in values.items()})
        for section, values in made.items()
    ]
    try:
        _import(installation, name, file, [Section(""), *sections])
    except BadLine as mistake:
        raise Refused(f"{file}: {mistake.why}") from None


def _content(file: Path) -> bytes:
    resolved(file)  # Refuses another user's link.
    try:
        if file.exists() and not file.is_file():
            raise Refused(f"{file} is not a regular file")
        with file.open("rb") as opened:
            content = opened.read(_LARGEST_BYTES + 1)
    except OSError as error:
        raise Refused(f"cannot read {file}: {error.strerror}") from None
    if len(content) > _LARGEST_BYTES:
        raise Refused(f"{file} is over {_LARGEST_MB} MB, the most that a baseline file may have")
    return content


def _text_at(folder: Path, path: str) -> str | None:
    file = folder / os.path.expanduser(path)
    if not os.path.lexists(file):
        return None
    try:
        return _content(file).decode(errors="surrogateescape")
    except Refused as refusal:
        raise ValueError(str(refusal)) from None


def _other_hosts(head: Section, scheduler: str) -> dict[str, Entry]:
    """Check the lines before the first section, and return those that introduce a host."""
    entries = {key.lower(): entry for key, entry in head.entries.items()}
    for key, (value, line) in entries.items():
        if key not in ("format", "scheduler") and not _OTHER_HOST.fullmatch(key):
            meant = hint(key, ["format", "scheduler"]) or "; is a [heading] missing above it?"
            raise BadLine(line, f"{key} does not belong before the first section{meant}")
        if not (isinstance(value, str) and re.fullmatch(r"\w[\w.-]*", value)):
            raise BadLine(line, f"{key} needs a name")
        if key == "scheduler" and value.lower() != scheduler:
            raise BadLine(line, f"this file is for {value}, but the scheduler here is {scheduler}")
    return {key: entry for key, entry in entries.items() if _OTHER_HOST.fullmatch(key)}


def _matched(named: dict[str, Entry], present: list[str]) -> dict[str, str]:
    """Map each `hostN` to the host here of the same name, or else to the next unnamed one."""
    by_name = {short_name(host): host for host in present}
    namesakes = {key: by_name.pop(short_name(str(one.value)), None) for key, one in named.items()}
    spare, matched = iter(by_name.values()), {}
    for key, (name, line) in named.items():
        matched[key] = host = namesakes[key] or next(spare, str(name))
        if host not in present and (not machine.addresses(host) or machine.is_this_host(host)):
            why = f"this installation has no further execution host to stand for {name}"
            raise BadLine(line, why)
    return matched


def _translation(
    installation: OpenInstallation,
    scheduler: Configure,
    others: dict[str, str],
    folder: Path = Path(),
) -> Translation:
    site, here = installation.site, installation.context.hosts.here
    present = scheduler.configuration()
    portability = (
        scheduler.portability(present) if isinstance(scheduler, Portable) else Portability()
    )
    installation.require_all_hosts()
    full_name = socket.getfqdn(here)
    placeholders = Placeholders(
        {"host": here, **others},
        {"host": full_name} if full_name.startswith(f"{here}.") else {},
        {"home": str(site.home), "second_home": str(site.second_home or site.home)}
        | dict(portability.places),
    )
    return Translation(
        portability, placeholders, present, site.has_private_home, partial(_text_at, folder)
    )

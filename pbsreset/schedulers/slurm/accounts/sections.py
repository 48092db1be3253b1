"""slurmdbd's rows as a baseline's sections: read from sacctmgr, or checked in an imported file.

They are 'qos NAME', 'account NAME', 'user NAME' and 'association ACCOUNT [USER [PARTITION]]'.
"""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from pbsreset.plugin import Configuration, Mistake, SchedulerError
from pbsreset.toolkit.configuration import kind_of, name_of, of_kind

QOS, ACCOUNT, USER, ASSOCIATION = KINDS = ("qos", "account", "user", "association")
ROOT = "root"
_LIMITS = """
    Priority GrpJobs GrpJobsAccrue GrpSubmitJobs GrpTRES GrpTRESMins GrpTRESRunMins GrpWall
    MaxTRESPerJob MaxTRESPerNode MaxTRESMinsPerJob MaxWall MinPrioThresh
"""
_OF_A_QOS = """
    Flags GraceTime LimitFactor UsageFactor UsageThreshold Preempt PreemptMode PreemptExemptTime
    MaxJobsPerAccount MaxJobsPerUser MaxJobsAccruePerAccount MaxJobsAccruePerUser
    MaxSubmitJobsPerAccount MaxSubmitJobsPerUser MaxTRESPerAccount MaxTRESPerUser
    MaxTRESRunMinsPA MaxTRESRunMinsPU MinTRESPerJob Description
"""
_OF_AN_ASSOCIATION = "Parent Fairshare QOS DefaultQOS MaxJobs MaxJobsAccrue MaxSubmitJobs"
KEYS = {
    QOS: (_LIMITS + _OF_A_QOS).split(),
    ACCOUNT: ["Coordinators", "Organization", "Description"],
    USER: ["DefaultAccount", "AdminLevel"],
    ASSOCIATION: (_OF_AN_ASSOCIATION + _LIMITS).split(),
}
"""Each is a name by which sacctmgr both shows and sets a value."""
TEXTS = ("Description", "Organization")
DEFAULTS = {
    QOS: {"Priority": "0", "GraceTime": "0", "PreemptMode": "cluster", "UsageFactor": "1"},
    ACCOUNT: {},
    USER: {"AdminLevel": "None"},
    ASSOCIATION: {"Fairshare": "1"},
}
"""What a new row has. A section leaves these out."""
_LISTS = ("Coordinators", "Flags", "Preempt", "PreemptMode", "QOS")
_FACTORS = ("LimitFactor", "UsageFactor", "UsageThreshold")
_LEVELS = {"none": "None", "operator": "Operator", "admin": "Administrator"}
_UNITS = {"K": 2**-10, "": 1, "M": 1, "G": 2**10, "T": 2**20, "P": 2**30}
# sacctmgr splits a name at commas, drops its quotes, and prints it between bars.
_NAME = re.compile(r"[^\s,|'\"`][^,|'\"`\x00-\x1f]*")
_TIME = re.compile(r"(?:(\d{1,9})-)?(\d{1,9})(?::(\d{1,9}))?(?::(\d{1,9}))?")
_IDENTITY = {ASSOCIATION: ["Cluster", "Account", "User", "Partition"], ACCOUNT: ["Account"]}
_IDENTITY |= {QOS: ["Name"], USER: ["User"]}
_OPTIONS = {ASSOCIATION: ["WOPLimits", "WithRawQOSLevel"], ACCOUNT: ["WithCoordinators"]}


class Rows(NamedTuple):
    ours: Configuration
    """This cluster's associations, and every account, user and QOS."""
    used_elsewhere: set[str]
    """The accounts, users and QOS that another cluster's associations name."""
    other_clusters: set[str]


def association(*names: str) -> str:
    return f"{ASSOCIATION} {shlex.join(filter(None, names))}"


def names_in(section: str) -> tuple[str, str, str]:
    """An association's account, user and partition. The last two may be empty."""
    account, user, partition, *_ = [*shlex.split(name_of(section)), "", ""]
    return account, user, partition


def items(value: str | None) -> list[str]:
    return value.split(",") if value else []


def _columns(kind: str) -> list[str]:
    """A text may hold bars and line feeds, so the row's name follows each to mark its end."""
    found = list(_IDENTITY[kind])
    for key in KEYS[kind]:
        found.append("ParentName" if key == "Parent" else key)
        # sacctmgr drops a column that is asked for twice, unless the widths differ.
        found += [f"{found[0]}%{len(found)}"] if key in TEXTS else []
    return found


def query(kind: str) -> list[str]:
    return ["show", kind, *_OPTIONS.get(kind, ()), f"format={','.join(_columns(kind))}"]


def _rows(kind: str, text: str) -> Iterator[tuple[Sequence[str], dict[str, str]]]:
    plain, count = r"([^|\n]*)", len(_IDENTITY[kind])
    cells = [plain] * count + [r"(.*?)\|\1" if key in TEXTS else plain for key in KEYS[kind]]
    pattern, place = re.compile(r"\|".join(cells) + r"\n", re.S), 0
    while place < len(text):
        if not (row := pattern.match(text, place)):
            raise SchedulerError(f"cannot read this {kind} of sacctmgr's: {text[place:]!r:.120}")
        place = row.end()
        yield row.groups()[:count], dict(zip(KEYS[kind], row.groups()[count:]))


def parse(answers: Mapping[str, str], cluster: str) -> Rows:
    """From sacctmgr's answer to the `query` of each kind."""
    found, coordinators = Rows({}, set(), set()), dict[str, list[str]]()
    for kind in KINDS:
        for names, values in _rows(kind, answers[kind]):
            is_association = kind == ASSOCIATION
            section = association(*names[1:]) if is_association else f"{kind} {names[0]}"
            if is_association and names[0] != cluster:
                found.other_clusters.add(names[0])
                named = named_by(section, values)
                found.used_elsewhere.update(one for one in named if kind_of(one) != ASSOCIATION)
            elif all(_NAME.fullmatch(name) for name in names if name) and names[0]:
                coordinators[section] = items(values.pop("Coordinators", ""))
                found.ours[section] = _normal(section, values, must_fit=False)
    # Keep only an account's own coordinators. sacctmgr also lists those inherited from its parents,
    # and lists twice a user who is both.
    for section in of_kind(found.ours, ACCOUNT):
        parent = found.ours.get(association(name_of(section)), {}).get("Parent")
        listed, above = coordinators[section], coordinators.get(f"{ACCOUNT} {parent}", [])
        if own := {name for name in listed if name not in above or listed.count(name) > 1}:
            found.ours[section]["Coordinators"] = ",".join(sorted(own))
    return found


def named_by(section: str, values: Mapping[str, str]) -> set[str]:
    """The sections that must exist for this one to."""
    levels = [*items(values.get("QOS")), *items(values.get("DefaultQOS"))]
    found = {f"{QOS} {name.lstrip('+-')}" for name in levels + items(values.get("Preempt"))}
    found |= {f"{USER} {name}" for name in items(values.get("Coordinators"))}
    if kind_of(section) == ASSOCIATION:
        account, user, _ = names_in(section)
        found |= {f"{ACCOUNT} {account}", *([f"{USER} {user}"] if user else [])}
        if above := account if user else values.get("Parent"):
            found.add(association(above))
    return found


def _normal(section: str, values: Mapping[str, str], must_fit: bool) -> dict[str, str]:
    found = {}
    for key, value in values.items():
        try:
            value = value and _normal_value(key, value)
        except ValueError as error:
            if must_fit:
                raise Mistake(f"{key} must be {error}, not {value!r:.60}", section, key) from None
        if value and value != DEFAULTS[kind_of(section)].get(key):
            found[key] = value
    return found


def _normal_value(key: str, value: str) -> str:
    """One spelling for each value. Raises ValueError with the form that it should have."""
    if key in TEXTS:
        return re.sub("['\"]", "`", re.sub("[A-Z]+", lambda found: found[0].lower(), value))
    if key in _LISTS or key in ("Parent", "DefaultQOS", "DefaultAccount"):
        names = {name.strip() for name in items(value if key == "Coordinators" else value.lower())}
        if not all(map(_NAME.fullmatch, names)) or (len(names) > 1 and key not in _LISTS):
            raise ValueError("names with commas between them" if key in _LISTS else "one name")
        return ",".join(sorted(names))
    if key == "AdminLevel":
        if not (level := _LEVELS.get(value.lower().removesuffix("istrator"))):
            raise ValueError("None, Operator or Administrator")
        return level
    if value == "-1":
        return ""
    if "TRES" in key:
        return ",".join(sorted(filter(None, map(_normal_count, items(value)))))
    if "Wall" in key or key.endswith("Time"):
        return _normal_time(key, value)
    if key == "Fairshare" and value.lower() == "parent":
        return "parent"
    if not re.fullmatch(r"\d{1,10}(\.\d{1,10})?" if key in _FACTORS else r"\d{1,10}", value):
        raise ValueError("a number")
    return f"{float(value):.6f}".rstrip("0").rstrip(".")


def _normal_count(item: str) -> str:
    found = re.fullmatch(r"\s*([\w/:.-]+)\s*=\s*(-1|\d{1,20}(?:\.\d+)?)([KMGTP]?)\s*", item, re.I)
    if not found:
        raise ValueError("like cpu=4,mem=8G")
    name, number, unit = found[1].lower(), found[2], found[3].upper()
    if number == "-1":
        return ""
    # Sizes are counted in megabytes, and a K of anything else is 1,024.
    is_size = name == "mem" or name.startswith("bb/")
    factor = _UNITS[unit] * (2**20 if unit and not is_size else 1)
    count = int(number) if factor == 1 and number.isdecimal() else round(float(number) * factor)
    return f"{name}={count}{'M' * is_size}"


def _normal_time(key: str, value: str) -> str:
    if not (found := _TIME.fullmatch(value)):
        raise ValueError("a time, such as 90 or 1-12:00:00")
    days, *parts = found.groups()
    numbers = [int(part) for part in parts if part]
    # As in Slurm, a time begins with minutes, unless it has days or three parts.
    units = (3600, 60, 1) if days or len(numbers) == 3 else (60, 1)
    seconds = int(days or 0) * 86400 + sum(number * unit for number, unit in zip(numbers, units))
    if key == "GraceTime":
        return str(int(value) if value.isdecimal() else seconds)
    minutes, seconds = (-(-seconds // 60), 0) if "Wall" in key else divmod(seconds, 60)
    days_shown = f"{minutes // 1440}-" if minutes >= 1440 else ""
    return f"{days_shown}{minutes // 60 % 24:02}:{minutes % 60:02}:{seconds:02}"


def checked(imported: Configuration, present: Configuration) -> Configuration:
    """An imported file's sections as `parse` would give them, with those that they imply."""
    wanted: Configuration = {}
    for typed in of_kind(imported, *KINDS):
        section, known = _checked_name(typed), {key.lower(): key for key in KEYS[kind_of(typed)]}
        if section in wanted:
            raise Mistake(f"[{section}] is there twice; keep one", typed)
        for key in (key for key in imported[typed] if key.lower() not in known):
            listed = ", ".join(sorted(known.values()))
            raise Mistake(f"{key} is no setting of this section; there are {listed}", typed, key)
        values = {known[key.lower()]: value for key, value in imported[typed].items()}
        wanted[section] = _normal(typed, values, must_fit=True)
    for section in (f"{QOS} normal", f"{ACCOUNT} {ROOT}", f"{USER} {ROOT}", association(ROOT)):
        if section in present and not (kind_of(section) == QOS and association(ROOT) in wanted):
            wanted.setdefault(section, dict(present[section]))
    _add_implied(wanted)
    for section, values in wanted.items():
        for missing in sorted(named_by(section, values) - wanted.keys() - present.keys()):
            raise Mistake(f"there is no [{missing}], which [{section}] needs", section)
    # Keep the objects that the file refers to without defining them, or the reset would delete
    # them.
    while needed := {one for name in wanted for one in named_by(name, wanted[name])} - set(wanted):
        wanted |= {section: present.get(section, {}) for section in sorted(needed)}
        _add_implied(wanted)
    for section in of_kind(wanted, ASSOCIATION):
        if depth(wanted, section) > len(wanted):
            raise Mistake("its parents form a circle", section, "Parent")
    return wanted


def _checked_name(section: str) -> str:
    kind = kind_of(section)
    try:
        names = shlex.split(name_of(section)) if kind == ASSOCIATION else [name_of(section)]
    except ValueError:
        names = []
    if not 0 < len(names) <= 3 or not all(map(_NAME.fullmatch, names)):
        form = "ACCOUNT [USER [PARTITION]]" if kind == ASSOCIATION else "NAME"
        raise Mistake(f"write [{kind} {form}], with no comma, bar or quote in a name", section)
    # Slurm keeps the case of a user's name, if slurmdbd.conf says so.
    first = names[0] if kind == USER else names[0].lower()
    return association(first, *names[1:]) if kind == ASSOCIATION else f"{kind} {first}"


def _add_implied(wanted: Configuration) -> None:
    """Add what sacctmgr would make along with these sections."""
    pairs = [names_in(section)[:2] for section in of_kind(wanted, ASSOCIATION)]
    for section in of_kind(wanted, USER):
        user, default = name_of(section), wanted[section].get("DefaultAccount")
        if default and (default, user) not in pairs:
            wanted[association(default, user)] = {}
            pairs.append((default, user))
    for account, user in pairs:
        wanted.setdefault(f"{ACCOUNT} {account}", {})
        if user:
            wanted.setdefault(f"{USER} {user}", {}).setdefault("DefaultAccount", account)
    for section in of_kind(wanted, ACCOUNT):
        name = name_of(section)
        own = wanted.setdefault(association(name), {})
        if name != ROOT:
            parent = own.setdefault("Parent", ROOT)
            wanted[section].setdefault("Organization", name if parent == ROOT else parent)
            wanted[section].setdefault("Description", name)
    for section in of_kind(wanted, QOS):
        wanted[section].setdefault("Description", name_of(section))


def depth(configuration: Configuration, section: str) -> int:
    """How many associations are above this one. More than there are, if they form a circle."""
    account, user, _ = names_in(section)
    count = int(bool(user))
    while count <= len(configuration):
        if not (account := configuration.get(association(account), {}).get("Parent", "")):
            break
        count += 1
    return count

"""Works out the sacctmgr commands that turn the present sections into the wanted ones.

Every command for an association names the cluster, so that no other cluster's rows change.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from pbsreset.plugin import Configuration
from pbsreset.schedulers.slurm.accounts.sections import (
    ACCOUNT,
    ASSOCIATION,
    DEFAULTS,
    QOS,
    TEXTS,
    USER,
    depth,
    items,
    names_in,
)
from pbsreset.toolkit.configuration import kind_of, name_of, of_kind

Order = list[str]
Values = Mapping[str, str]

# The values that an empty list unsets. For most others, -1 does.
_CLEARED_BY_NOTHING = ("QOS", "Preempt", *TEXTS)


def additions(wanted: Configuration, present: Configuration, cluster: str) -> Iterator[Order]:
    """The new rows get their values from `changes`."""
    if names := [name_of(one) for one in of_kind(wanted, QOS) if one not in present]:
        yield ["add", QOS, f"name={','.join(names)}"]
    for section in _from_the_top(wanted):
        account, user, partition = names_in(section)
        if section in present:
            continue
        if user:
            place = [f"account={account}", *([f"partition={partition}"] if partition else [])]
            yield ["add", USER, f"name={user}", f"cluster={cluster}", *place]
        else:
            parent = f"parent={wanted[section].get('Parent', 'root')}"
            yield ["add", ACCOUNT, f"name={account}", f"cluster={cluster}", parent]


def changes(wanted: Configuration, present: Configuration, cluster: str) -> Iterator[Order]:
    for section in [*of_kind(wanted, QOS, ACCOUNT, USER), *_from_the_top(wanted)]:
        if section in present and wanted[section] != present[section]:
            yield from _changes(section, wanted[section], present[section], cluster)


def removals(wanted: Configuration, present: Configuration, cluster: str) -> Iterator[Order]:
    """Deleting a user or an account deletes its associations too."""
    extra = {section: values for section, values in present.items() if section not in wanted}

    def whole(kind: str) -> Iterator[Order]:
        if names := list(map(name_of, of_kind(extra, kind))):
            yield ["delete", kind, "where", f"name={','.join(names)}"]

    yield from whole(USER)
    for section in reversed(_from_the_top(present)):
        account, user, _ = names_in(section)
        if section in extra and (f"{USER} {user}" if user else f"{ACCOUNT} {account}") not in extra:
            yield ["delete", *_where(section, cluster)]
    yield from whole(ACCOUNT)
    yield from whole(QOS)


def _from_the_top(configuration: Configuration) -> list[str]:
    return sorted(of_kind(configuration, ASSOCIATION), key=lambda one: depth(configuration, one))


def _where(section: str, cluster: str) -> Order:
    if kind_of(section) != ASSOCIATION:
        return [kind_of(section), "where", f"name={name_of(section)}"]
    account, user, partition = names_in(section)
    if not user:
        return [ACCOUNT, "where", f"name={account}", f"cluster={cluster}"]
    # Always pass partition=. Empty, it selects the association with no partition. Left out, it
    # would select all of them.
    place = f"account={account}", f'partition="{partition}"'
    return [USER, "where", f"name={user}", f"cluster={cluster}", *place]


def _changes(section: str, wanted: Values, present: Values, cluster: str) -> Iterator[Order]:
    kind, where = kind_of(section), _where(section, cluster)
    keys = [key for key in {**wanted, **present} if wanted.get(key) != present.get(key)]
    settings = []
    for key in keys:
        want, have = wanted.get(key, DEFAULTS[kind].get(key, "")), present.get(key, "")
        if key == "Coordinators":
            for verb, names, others in (("add", want, have), ("delete", have, want)):
                if listed := ",".join(sorted(set(items(names)) - set(items(others)))):
                    yield [verb, "coordinator", f"account={name_of(section)}", f"names={listed}"]
        elif key == "DefaultAccount":
            # A default account is set per cluster, and never unset: it goes with the user's last
            # association there.
            if want:
                yield ["modify", *where, f"cluster={cluster}", "set", f"{key}={want}"]
        elif key == "Parent":
            yield ["modify", *where, "set", f"{key}={want}"]
        elif key == "QOS" and want[:1] in ("+", "-") and have:
            # Clear the list first. A QOS with + or - is relative to the parent's list, and sacctmgr
            # would merge it with the present value.
            yield ["modify", *where, "set", "QOS=", "DefaultQOS=-1"]
            settings += [f"QOS={want}", f"DefaultQOS={wanted.get('DefaultQOS', -1)}"]
        elif "TRES" in key:
            gone = _names_of_counts(have) - _names_of_counts(want)
            counts = [*items(want), *(f"{name}=-1" for name in sorted(gone))]
            settings.append(f"{key}={','.join(counts)}")
        else:
            settings.append(f"{key}={want or ('' if key in _CLEARED_BY_NOTHING else -1)}")
    if settings:
        yield ["modify", *where, "set", *dict.fromkeys(settings)]


def _names_of_counts(value: str) -> set[str]:
    return {item.partition("=")[0] for item in items(value)}

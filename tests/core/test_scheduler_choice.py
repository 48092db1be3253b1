"""Which scheduler a call acts on when none is given, and how fresh the list of plugins is."""

import os

import pytest

from pbsreset import Refused
from pbsreset.core import registry

VARIABLES = {
    "htcondor": "CONDOR_CONFIG",
    "openpbs": "PBS_CONF_FILE",
    "slurm": "SLURM_CONF",
    "torque": "PBS_SERVER_HOME",
}


@pytest.fixture
def set_up(monkeypatch):
    """The names of the schedulers that this host seems to have. The environment names none."""
    names = set()
    for name, plugin in registry.schedulers(print).items():
        monkeypatch.setattr(plugin, "detect", lambda name=name: name in names)
    for variable in [*VARIABLES.values(), "PBSRESET_SCHEDULER", "PBSRESET_PRIVATE"]:
        monkeypatch.delenv(variable, raising=False)
    return names


def chosen():
    return registry.scheduler(None, print)[0]


@pytest.mark.parametrize("name", VARIABLES)
def test_what_the_environment_names_wins(set_up, monkeypatch, name):
    set_up.update(VARIABLES)
    monkeypatch.setenv(VARIABLES[name], "/somewhere")
    assert chosen() == name

    set_up.remove(name)
    with pytest.raises(Refused, match=f"{VARIABLES[name]}=/somewhere"):
        chosen()


@pytest.mark.parametrize("other", ["htcondor", "openpbs", "torque"])
def test_of_several_none_is_guessed(set_up, monkeypatch, other):
    set_up.add("slurm")
    assert chosen() == "slurm"

    set_up.add(other)
    with pytest.raises(Refused, match="choose one with --scheduler"):
        chosen()

    for name in set_up:
        monkeypatch.setenv(VARIABLES[name], "/somewhere")
    with pytest.raises(Refused, match="choose one with --scheduler"):
        chosen()


def test_a_reinstall_within_the_same_second_is_seen(toy, tmp_path):
    toy.environment["XDG_CACHE_HOME"] = str(tmp_path / "cache")
    toy.install("mine", strategies={"before": "toy:Gentle"})
    assert "before" in toy.run("strategies", "--json", scheduler=None).json["strategies"]

    (listing,) = tmp_path.glob("**/mine*/entry_points.txt")
    times = listing.stat()
    listing.write_text(listing.read_text().replace("before", "after"))
    os.utime(listing, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert "after" in toy.run("strategies", "--json", scheduler=None).json["strategies"]

"""Reading what systemctl says, and telling whose daemon a unit would start."""

import random
import shlex

import pytest

from pbsreset.toolkit.onhost import systemd
from pbsreset.toolkit.onhost.service_managers import Invocation

# As systemd 257 shows the units of Debian's packages, and one that does not exist.
_SHOWN = """\
MainPID=410
ExecStart={{ path=/usr/sbin/slurmctld ; argv[]=/usr/sbin/slurmctld --systemd $SLURMCTLD_OPTIONS ; \
ignore_errors=no ; start_time=[n/a] ; stop_time=[n/a] ; pid=410 ; code=(null) ; status=0/0 }}
ControlGroup=/system.slice/slurmctld.service
Environment={environment}
EnvironmentFiles={file} (ignore_errors=yes)
User=slurm
KillMode=control-group
Id=slurmctld.service
LoadState=loaded
ActiveState=active
UnitFileState=disabled

MainPID=0
ControlGroup=
Environment=
User=
KillMode=control-group
Id=absent.service
LoadState=not-found
ActiveState=inactive
UnitFileState=
"""


def test_a_unit_is_read_and_one_that_does_not_exist_is_left_out(tmp_path):
    (unit,) = systemd.parse(_SHOWN.format(environment="", file=tmp_path / "absent"))

    assert unit == systemd.Unit(
        name="slurmctld.service",
        state="active",
        is_enabled=False,
        main_pid=410,
        kills_all=True,
        cgroup="/system.slice/slurmctld.service",
        user="slurm",
        program="/usr/sbin/slurmctld",
        arguments=["--systemd"],
        environment={},
    )


@pytest.mark.parametrize(
    "text",
    [
        'SLURMCTLD_OPTIONS="-v -f /srv/slurm.conf"\n',
        "# SLURMCTLD_OPTIONS=-f /old\r\n\r\n SLURMCTLD_OPTIONS = '-v -f/srv/slurm.conf'\r\n",
        "SLURMCTLD_OPTIONS=-f /old\n; a comment\nSLURMCTLD_OPTIONS=-v \\\n  -f /srv/slurm.conf",
    ],
)
def test_options_come_from_the_environment_file_which_overrides_the_unit(tmp_path, text):
    file = tmp_path / "default"
    file.write_bytes(text.encode())

    (unit,) = systemd.parse(_SHOWN.format(environment='"SLURMCTLD_OPTIONS=-f /unit"', file=file))

    assert Invocation(unit.arguments, unit.environment, unit.user).option("-f") == "/srv/slurm.conf"


@pytest.mark.parametrize("seed", range(20))
def test_any_value_of_a_variable_is_read_whole(seed):
    dice = random.Random(seed)
    given = {f"V{n}": "".join(dice.choices("a /=$'\"\\;{}", k=dice.randrange(9))) for n in range(4)}
    line = shlex.join(map("=".join, given.items()))

    (unit,) = systemd.parse(_SHOWN.format(environment=line, file="/absent"))

    assert unit.environment == given

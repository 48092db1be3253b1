"""A private OpenPBS with several nodes."""

import sys

import pytest

pytestmark = pytest.mark.real("openpbs")
PBSRESET = [sys.executable, "-m", "pbsreset"]
BASELINE = """\
format = 1
[node {{host}}]
comment = of all
[node b]
resources_available.ncpus = 7
[file {{host}} mom_priv/prologue]
content =
    | #!/bin/sh
    | echo $1 >> PROLOGUES
"""
SPREAD = """
qsub() { setpriv --reuid alice --regid alice --init-groups qsub -f -koe "$@"; }
spread() { qsub -l select=3 -l place=scatter "$@" >/dev/null; }
show() { pbsnodes -a | awk '/^[^ ]/ { printf $1 } /available.ncpus/ { print $3 }'; }
"""


def run_inside(lab, script, *options):
    lab.require_22_05("named nodes on one host")
    private = ["private", "--scheduler", "openpbs", *options]
    return lab.run(*PBSRESET, *private, "--", "sh", "-ec", SPREAD + script, "sh", *PBSRESET).out


def test_a_job_is_spread_over_them_and_a_reset_ends_it_on_all(lab):
    script = f"""show; spread -- /opt/pbs/bin/pbsdsh -- {lab.sleep}
        until [ $(pgrep -fc '^[^ ]*sleep {lab.sleep.split()[-1]}') = 3 ]; do sleep 0.1; done
        "$@" --strategy fast-kill >&2; pgrep -fc '^[^ ]*sleep {lab.sleep.split()[-1]}' || :
        spread -W block=true -- /opt/pbs/bin/pbsdsh -- /bin/true"""

    shown = run_inside(lab, script, "--nodes", "3", "--cpus", "5")

    assert shown.split() == ["node15", "node25", "node35", "0"]


def test_a_release_that_cannot_have_them_is_refused(lab):
    programs = lab.scratch / "old"
    for name in ("sbin/pbs_server.bin", "libexec/pbs_pgsql_env.sh", "libexec/pbs_habitat"):
        (programs / name).parent.mkdir(parents=True, exist_ok=True)
        (programs / name).write_text("PBS_VERSION=20.0.1\n")
        (programs / name).chmod(0o755)
    words = ["private", "--scheduler", "openpbs", "--nodes", "2", "--", "true"]

    outcome = lab.run(*PBSRESET, *words, environment={"PBS_EXEC": str(programs)}, check=False)

    assert outcome.code == 3 and "20.0.1 cannot have --nodes" in outcome.err


@pytest.mark.long
def test_they_share_a_baseline_and_outlast_a_wipe(lab):
    file, proof = lab.scratch / "baseline", lab.scratch / "prologues"
    file.write_text(BASELINE.replace("PROLOGUES", str(proof)))
    script = """pbsnodes -a | grep -c 'of all'; pbsnodes b | grep available.ncpus
        qsub -W block=true -l select=vnode=c -- /bin/true >/dev/null
        qmgr -c 'delete node b'; "$@" --baseline private >&2; pbsnodes -a | grep -c 'of all'
        pbsnodes -a | grep '^[^ ]'
        "$@" --strategy wipe >&2; spread -W block=true -- /opt/pbs/bin/pbsdsh -- /bin/true"""

    shown = run_inside(lab, script, "--nodes", "a,b,c", "--baseline", file)

    assert shown.split() == ["3", "resources_available.ncpus", "=", "7", "3", "a", "b", "c"]
    assert len(proof.read_text().split()) == 1

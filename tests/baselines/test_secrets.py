"""What not every user may read gets into no report, message, export or private copy."""

import os
import stat
import sys

import pytest

import pbsreset
from pbsreset.api import export_and_list_secrets
from pbsreset.baselines import syntax
from pbsreset.baselines.placeholders import Placeholders
from pbsreset.baselines.translation import Translation
from pbsreset.plugin import Mistake, Portability

SECRET = "made-up-secret"
# For each scheduler, a file that its baselines record. A comment is valid in all of them.
_RECORDED = {
    "openpbs": lambda lab: lab.home / "mom_priv/epilogue",
    "torque": lambda lab: lab.home / "mom_priv/epilogue",
    "slurm": lambda lab: lab.conf.with_name("job_submit.lua"),
    "htcondor": lambda lab: lab.pool.config.with_name("secret.config"),
}
_EDITING_TEST = "def test_edit(clean_pbs):\n    open({!r}, 'w').write('# gone\\n')\n"
_SEARCH_AS_NOBODY = (
    'find "$0" -type f -exec setpriv --reuid nobody --regid 65534 --clear-groups '
    f'grep -ls {SECRET} {{}} +; grep -rls {SECRET} "$0" | wc -l'
)


def mode_of(file):
    return stat.S_IMODE(file.stat().st_mode)


@pytest.fixture
def secret_file(lab, monkeypatch):
    monkeypatch.setitem(lab.environment, "PBSRESET_STATE_DIR", str(lab.scratch / "state"))
    file = _RECORDED[lab.scheduler](lab)
    lab.undo.callback(file.unlink, missing_ok=True)
    file.write_text(f"#!/bin/sh\n# {SECRET}\n")
    file.chmod(0o700)
    if lab.scheduler == "htcondor":
        text = lab.pool.config.read_text()
        lab.undo.callback(lab.pool.config.write_text, text)
        lab.pool.config.write_text(f"{text}include ifexist : $(CONFIG_ROOT)/{file.name}\n")
    lab.reset("baseline", "save", "site")
    return file


@pytest.mark.needs("baselines")
def test_reports_name_a_closed_file_and_show_no_line_of_it(lab, secret_file):
    secret_file.write_text(f"#!/bin/sh\n# another {SECRET}\n")
    # Its mode in the baseline still counts.
    secret_file.chmod(0o755)
    for words in (["baseline", "diff", "site"], ["--baseline", "site", "--json", "--verbose"]):
        outcome = lab.pbsreset(*words)
        assert secret_file.name in outcome.out and SECRET not in outcome.out + outcome.err
    assert outcome.code == 0 and mode_of(secret_file) == 0o700

    suite = lab.scratch / "test_it.py"
    suite.write_text(_EDITING_TEST.format(str(secret_file)))
    report = lab.run(sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", suite).out
    assert secret_file.name in report and SECRET not in report


@pytest.mark.needs("baselines")
def test_only_its_owner_may_read_an_export_that_holds_a_closed_file(lab, secret_file):
    file = lab.scratch / "site.baseline"
    file.write_text("an earlier export\n")
    file.chmod(0o644)
    with file.open() as opened_before:
        outcome = lab.pbsreset("baseline", "export", "site", str(file))
        assert SECRET not in opened_before.read()
    assert outcome.code == 0 and secret_file.name in outcome.err
    assert SECRET in file.read_text() and mode_of(file) == 0o600


@pytest.mark.real()
@pytest.mark.skipif(os.geteuid() != 0, reason="reads as another user")
def test_no_other_user_can_read_a_private_schedulers_copy(lab, secret_file):
    options = ["--scheduler", lab.scheduler, "--baseline", "site"]
    inside = ["sh", "-c", f"exec sh -c '{_SEARCH_AS_NOBODY}' \"$PBSRESET_PRIVATE/..\""]
    *readable, copies = lab.run(*lab.command("private", *options, "--", *inside)).out.split()
    assert readable == [] and int(copies) > 0


@pytest.mark.parametrize("place", ["hook", "closed folder"])
def test_a_hooks_script_and_a_file_in_a_closed_folder_are_secret(site, place):
    def write(line):
        if place == "hook":
            site.hook_text("check", "python", f"# {line}\n")
        else:
            site.append("sched_priv/holidays", f"* {line}\n", 0o644)

    site.qmgr("create hook check")
    write(SECRET)
    site.save()
    write(f"another {SECRET}")
    (line,) = site.diff()
    assert "added 1 line" in line and SECRET not in line
    pbsreset.export_baseline("saved", site.lab.scratch / "export", scheduler="openpbs")
    assert mode_of(site.lab.scratch / "export") == 0o600


def test_a_private_schedulers_copy_stays_closed_without_the_sites_folder(site):
    folder = site.home / "mom_priv"
    site.append("mom_priv/epilogue", f"# {SECRET}\n", 0o755)
    site.save()
    site.lab.undo.callback(folder.chmod, mode_of(folder))
    folder.chmod(0o700)
    file = site.lab.scratch / "export"
    export_and_list_secrets("saved", file, for_private=True, scheduler="openpbs")
    assert "mom_priv/epilogue]\nmode = 0750\n" in file.read_text()


def translation(is_confined=False, **described):
    placeholders = Placeholders({"host": "h"}, {}, {"home": "/home", "second_home": "/home"})
    return Translation(Portability(**described), placeholders, {}, is_confined)


def sections(text):
    return syntax.parse(f"format = 1\n{text}".encode())[1:]


@pytest.mark.parametrize(("mode", "secrets"), [("0644", []), ("0640", ["file h a.conf"])])
def test_an_export_is_closed_only_for_a_reason(mode, secrets):
    configuration = {"file h a.conf": {"content": "x\n", "mode": mode, "owner": "0:0"}}
    assert translation().secrets_in(configuration | {"server": {"comment": "x"}}) == secrets


@pytest.mark.parametrize(("mode", "is_public"), [("0600", True), ("0644", False)])
def test_an_import_points_at_a_secret_line_without_quoting_it(mode, is_public):
    def check(wanted):
        raise Mistake("is wrong", "file h a.conf", "content", SECRET)

    typed = sections(f"[file h a.conf]\nmode = {mode}\ncontent =\n| right\n| {SECRET}\n")
    with pytest.raises(syntax.BadLine, match=r"^line 6: a line of a\.conf on h is wrong$"):
        translation(check=check).to_configuration(typed, ["h"], is_public=is_public)


def test_a_private_scheduler_gets_no_way_to_the_machines_files():
    typed = sections("[file h prologue]\nlink = /site/prologue\ncontent =\n| x\n")
    (record,) = translation(is_confined=True).to_configuration(typed, ["h"]).values()
    assert record["content"] == "x\n" and "link" not in record
    with pytest.raises(syntax.BadLine, match="outside the private"):
        translation(is_confined=True).to_configuration(sections("[file h /site/x]\n"), ["h"])

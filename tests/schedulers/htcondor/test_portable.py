"""What an export leaves out, and what an import keeps or refuses. It needs no HTCondor."""

import pytest

from pbsreset.baselines.syntax import BadLine
from pbsreset.schedulers.htcondor.onhost.config import Config
from pbsreset.schedulers.htcondor.portable import portability
from tests.baselines.test_file_format import exported, file, imported

MAIN, SITE = "file head condor_config", "file head config.d/site"
HEAD = "format = 1\n[file head condor_config]\n"
_DUMP = "SPOOL = /no/s\nLOG = /no/l\nBIN = /no/b\nCONFIG_ROOT = /no\nLOCAL_CONFIG_FILE = /no/local"
LOCAL = [
    "ALLOW_CONFIG = root@*, \\\n   daemon@*\n",
    "ALLOW_CONFIG = root@*, \\ \r\n# nobody@*, \\\n   daemon@*\n",
    "SEC_X @=end\n daemon\n@endless\n @end\n",
    "if $(A)\n if $(B)\n  C = 1\n endif\n ALLOW_WRITE = daemon\nendif\n",
    "SCHEDD.DENY_WRITE = daemon\n",
    "use SECURITY : daemon\n",
    "SCHEDD_HOST = daemon\n",
    "network_hostname = daemon\n",
    "FLOCK_TO = daemon\n",
]
SHARED = ["A = 1 \\\n LOG = 2\n", "A @=end\nLOG = 2\n@end\n", "if $(A)\n B = 1\nendif\n"]


def pool(files):
    present = {MAIN: file(""), "file head config.d/": {"mode": "0755"}}
    present |= {section: file(text) for section, text in files.items()}
    return {"present": present, **vars(portability(Config(_DUMP), present))}


@pytest.mark.parametrize("local", LOCAL)
def test_a_local_setting_is_left_out_and_kept_as_a_whole(local):
    here = pool({SITE: f"# a comment does not go on \\\n{local}A = 1\n"})
    text = exported(here["present"], **here)

    assert "daemon" not in text
    assert imported(text, **here) == here["present"]
    assert imported(text, **pool({}))[SITE] == file("# a comment does not go on \\\nA = 1\n")
    assert imported(HEAD, **here)[SITE] == file(local)


@pytest.mark.parametrize("shared", SHARED)
def test_any_other_setting_is_carried_over_as_a_whole(shared):
    here = pool({MAIN: shared})
    there = pool({MAIN: shared.replace("2", "3").replace("B", "C") + "LOG = /own\n"})

    content = imported(exported(here["present"], **here), **there)[MAIN]["content"]

    assert sorted(content.split(shared)) == ["", "LOG = /own\n"]


def test_an_included_file_is_not_cut_and_its_local_lines_stay_in_force():
    mixed = "A = 1\nALLOW_READ = x\n"
    here = pool({MAIN: "include : /mine", "file head /mine": mixed, "file head local": mixed})

    wanted = imported(HEAD + "content = B = 2\n", **here)

    assert wanted[MAIN] == file("B = 2\nALLOW_READ = x\n") and "file head /mine" not in wanted
    assert wanted["file head local"] == file("ALLOW_READ = x\n")


def test_values_are_spelled_as_the_daemons_show_them():
    typed = "[submitter a@x]\nFactor = 5\nceiling = 007\n[runtime Schedd]\nmax_x = ' 5'\n"

    wanted = imported(HEAD + typed + "[runtime startd]\n", **pool({}))

    assert {name: wanted[name] for name in wanted if not name.startswith("file")} == {
        "submitter a@x": {"factor": "5.0", "ceiling": "7"},
        "runtime schedd": {"MAX_X": "5"},
    }


MISTAKES = {
    "format = 1\n[submitter a@x]\nfactor = 5\n": "line 1: there is no .file {{host}} condor_config",
    HEAD + "absent\n": "line 2: there is no .file {{host}} condor_config",
    HEAD + "content =\n| A = 1\n|   daemon@*\n": "line 3: 'daemon@.' in condor_config is not NAME",
    HEAD + "content =\n| A @=end\n| 1\n": "line 3: 'A @=end' needs a line @end",
    HEAD + "[runtime shedd]\nA = 1\n": "line 3: .* did you mean schedd",
    HEAD + "[submitter alice]\nfactor = 5\n": "line 3: write .submitter USER@DOMAIN",
    HEAD + "[submitter a@x]\nfloor = 1.5\n": "line 4: floor needs a whole number",
    HEAD + "[submitter a@x]\nfactor = 0.5\n": "line 4: factor needs to be at least 1",
}


@pytest.mark.parametrize(("text", "message"), MISTAKES.items())
def test_a_mistake_is_named(text, message):
    with pytest.raises(BadLine, match=message):
        imported(text, **pool({MAIN: "LOG = /own\n"}))


def test_a_new_file_cannot_lead_to_another_pool():
    typed = "[file head config.d/new]\ncontent =\n| CONDOR_HOST = far\n| A = 1\n"
    typed += "[runtime schedd]\nCOLLECTOR_HOST = far\n"

    wanted = imported(HEAD + typed, **pool({}))

    assert wanted["file head config.d/new"] == file("A = 1\n") and "runtime schedd" not in wanted

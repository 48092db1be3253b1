"""The text of baseline files, for any scheduler: round trips, editors' habits and mistakes."""

import os
import random

import pytest

from pbsreset.baselines import syntax
from pbsreset.baselines.placeholders import Placeholders
from pbsreset.baselines.syntax import BadLine, Entry, Section
from pbsreset.baselines.translation import Translation
from pbsreset.plugin import Portability

OWNER = f"{os.geteuid()}:{os.getegid()}"
PIECES = [
    *"aab#;=|@-+[]\"'\\ \t\r\n\n\n{}é\u2028\ufeff\x85\0\udcff\u201c😀",
    *(
        "head",
        "head.lab",
        "/var/q",
        "{{host}}",
        "{{\\home}}",
        "{{",
        "}}",
        "unset ",
        "absent",
        " # ",
    ),
]
LONG = "".join(f"# part {number}\n\nsetting{number}: on\tall\n#\n" for number in range(8))


def file(content, mode="0644"):
    return {"mode": mode, "owner": OWNER, "content": content}


def translation(host="head", home="/var/q", present=None, **portability):
    placeholders = Placeholders({"host": host}, {"host": f"{host}.lab"}, {"home": home})
    return Translation(Portability(**portability), placeholders, present or {})


def exported(configuration, **site):
    sections = translation(**site).to_sections(configuration)
    return syntax.render([Section("", {"format": Entry("1")}), *sections])


def imported(text, host="head", **site):
    content = text.encode() if isinstance(text, str) else text
    return translation(host, **site).to_configuration(syntax.parse(content)[1:], [host])


def any_text(chance, most=8):
    return "".join(chance.choices(PIECES, k=chance.randrange(most)))


def edited(chance, text):
    lines = text.splitlines(keepends=True)
    for _ in range(chance.randrange(5)):
        place = chance.choice([0, len(lines), chance.randrange(len(lines))])
        added = [chance.choice([*lines, any_text(chance)]) for _ in range(chance.randrange(3))]
        lines[place : place + chance.randrange(3)] = added
    return "".join(lines)


@pytest.mark.parametrize("seed", range(4))
def test_any_configuration_comes_back_whole(seed):
    chance = random.Random(seed)
    installed = {"server": {"a": "1", "b": "2"}, "queue old": {}, "file head conf": file(LONG)}
    for _ in range(150):
        configuration = {
            f"queue {any_text(chance)}": {any_text(chance): any_text(chance, 20) for _ in range(3)},
            "server": {key: chance.choice("12") for key in chance.sample("abc", 2)},
            "file head conf": file(edited(chance, LONG)),
            "file head other": file(any_text(chance, 30), chance.choice(["0644", "0755"])),
        }
        text = exported(configuration, installed=installed)
        assert imported(text, installed=installed) == configuration, text
        saved = "\ufeff" + "".join(f"{line.strip()} \r\n" for line in text.split("\n"))
        assert imported(saved, installed=installed) == configuration, text


@pytest.mark.parametrize("seed", range(2))
def test_any_text_is_read_or_blamed_by_line(seed):
    chance, outcomes = random.Random(seed), set()
    text = exported({"queue a": {"x": "1"}, "file head conf": file(LONG[:60], "0600")})
    for _ in range(500):
        try:
            imported(edited(chance, text).encode(errors="surrogateescape"))
            outcomes.add("read")
        except BadLine as mistake:
            outcomes.add(str(mistake).split()[0])
    assert outcomes == {"read", "line"}


def test_a_small_change_to_a_long_text_is_written_as_such():
    installed = {"file head conf": file(LONG)}
    changed = {"file head conf": file(LONG.replace("setting3: on", "setting3: off"))}
    assert exported(changed, installed=installed).split("\n")[2:] == [
        "[file {{host}} conf]",
        "content =",
        "    - setting3: on\tall",
        "    + setting3: off\tall",
        "",
    ]


def cluster(host, home):
    """Its first host is called slurm, like much else."""
    return {
        f"node {host}[0]": {"Mom": f"{host}.lab", "comment": "slurm", "logs": f"{home}/log"},
        "queue slurm": {"managers": f"slurm@{host}", "nodes": f"slurm2,{host}", "x": "/var/qq"},
        "hook h": {"script": "import slurm\nslurm.host(f'{host}')\n"},
        f"file {host} slurm.conf": file(
            f"SlurmUser=slurm\nNodeName={host} CPUs=2\nPartitionName=slurm Nodes={host}\n"
            f"StateSaveLocation={home}\n$clienthost {host}\n{host}[0]: a = 1\nHost=/a/slurm/x\n"
        ),
    }


def test_the_host_and_the_home_are_those_of_the_importer():
    text = exported(cluster("slurm", "/var/q"), host="slurm")
    assert imported(text, host="ci-7", home="/tmp/x y") == cluster("ci-7", "/tmp/x y")


def test_each_host_keeps_its_local_lines():
    rules = {"local_lines": {"conf": "Port="}}
    here = {"file head conf": file("a=1\nPort=1\nb=2\n")}
    text = exported(here, **rules)
    assert "Port" not in text
    assert imported(text, present=here, **rules) == here
    changed = {"file head conf": file("a=1\nPort=1\nb=3\nc=4")}
    assert imported(text, present=changed, **rules) == here
    there = {"file head conf": file("Port=2\nc=3\n")}
    assert imported(text, present=there, **rules) == {"file head conf": file("Port=2\na=1\nb=2\n")}


@pytest.mark.parametrize("section", ["", "[file head own]\nabsent\n"])
def test_a_file_that_an_import_lacks_keeps_its_local_lines(section):
    present = {"file head own": file("a=1\nPort=1\n", "0600"), "file head other": file("a=1\n")}
    text = f"format = 1\n[file head conf]\n{section}"
    assert imported(text, present=present, local_lines={".*": "Port="}) == {
        "file head conf": file(""),
        "file head own": file("Port=1\n", "0600"),
    }


def test_a_host_that_an_import_does_not_mention_is_left_alone():
    present = {"file far d/": file(""), "file far conf": file("Port=1\na=1\n")}
    rules = {"installed": {"file far d/": {}}, "local_lines": {".*": "Port="}, "main_file": "conf"}
    sections = syntax.parse(b"format = 1\n[file head conf]\n")[1:]
    wanted = translation(present=present, **rules).to_configuration(sections, ["head", "far"])
    assert wanted == {"file head conf": file("")}


CLEAN = 'format = 1\n[queue a]\nx = 1 2\ny = "Zürich"\nscript =\n    | if a:\n    |\n    |     b\n'
HABITS = {
    "utf-16": CLEAN.encode("utf-16"),
    "old mac": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.rstrip(),
    "no indent": CLEAN.replace("    |", "|"),
    "no spaces": CLEAN.replace(" = ", "="),
    "blank lines": CLEAN.replace("\n", "\n \n"),
    "comments": "; top\n" + CLEAN.replace("]", "] # a").replace("2\n", "2  # b\n# c\n"),
    "single quotes": CLEAN.replace('"', "'"),
    "capitals": CLEAN.replace("format", "Format").replace("[queue a]", "[ Queue  a ]"),
}


@pytest.mark.parametrize("habit", HABITS)
def test_it_reads_the_same_however_it_was_saved(habit):
    expected = {"queue a": {"x": "1 2", "y": "Zürich", "script": "if a:\n\n    b\n"}}
    assert imported(HABITS[habit]) == expected


MISTAKES = [
    ("", "line 1: a baseline file starts with"),
    ("format = 2\n<new syntax>\n", "line 1: this pbsreset reads format 1, not '2'"),
    (b"format = 1\n[a]\nx = \xfc\n", "line 3: this is not UTF-8"),
    ("[queue a\n", "line 2: .* is no heading"),
    ("[queue a]\nx: 1\n", "line 3: .* is not KEY = VALUE"),
    ("[queue a]\nx = 1\nx = 2\n", "line 4: x is already on line 3"),
    ("[queue a]\n[queue a]\n", r"line 3: \[queue a\] is already on line 2"),
    ("[queue a]\nx = job #1\n", "line 3: # may begin a comment"),
    ("[queue a]\nx = \u201ca\u201d\n", "line 3: . is a curly quote"),
    ("[queue a]\nx = 1\xa02\n", "line 3: the value has an invisible"),
    ("[queue a]\nx+= 1\n", r"line 3: \+= has no meaning"),
    ("[queue a]\nx += 1\n", r"line 3: \+= has no meaning"),
    ("[queue a]\nx = {{host2}}\n", "line 3: {{host2}} needs a line"),
    ("[queue a]\nabsent\nx = 1\n", "line 4: a section that is absent"),
    ("[qeueu a]\n", "line 2: .* did you mean queue"),
    ("[file elsewhere conf]\n", "line 2: elsewhere is no host"),
    ("[file head ../x]\n", "line 2: .* is no plain path"),
    ("[file head x]\nmode = rw\n", "line 3: a mode is octal"),
    ("[file head x]\nowner = no-such-user\n", "line 3: this host has no user"),
    ("[file head x]\ncontents = a\n", "line 3: .* did you mean content"),
    ("[file head x]\ncontent =\n+ a\n- b\n", "line 5: .* has no line 'b'"),
    ("[file head x]\ncontent =\n| a\n+ b\n", "line 5: give either"),
]


@pytest.mark.parametrize(("text", "message"), MISTAKES)
def test_a_mistake_is_named_by_line(text, message):
    text = "format = 1\n" + text if text[:1] == "[" else text
    with pytest.raises(BadLine, match=message):
        imported(text, present={"queue b": {}})


def test_a_plugins_place_may_be_named_in_capitals():
    placeholders = Placeholders({"host": "head"}, {}, {"SPOOL": "/var/site"})
    assert placeholders.fill(placeholders.hide("/var/site", "path")) == "/var/site"


@pytest.mark.parametrize(
    ("section", "key", "text"),
    [
        ("hook h", "script", "a/b.py"),
        ("hook h", "script", "pass"),
        ("file head f", "content", "./x"),
    ],
)
def test_a_text_that_looks_like_a_path_comes_back_as_it_was(section, key, text):
    assert imported(exported({section: {key: text}}))[section][key] == text


def test_a_script_of_one_line_is_still_taken_as_typed():
    wanted = imported("format = 1\n[hook h]\nscript = import pbs; pbs.logmsg(1, 'a/b')")
    assert wanted["hook h"]["script"] == "import pbs; pbs.logmsg(1, 'a/b')"

"""pbs.conf as people really write it."""

import os
import random

import pytest

from pbsreset.schedulers.openpbs.onhost import conf

CLEAN = "PBS_SERVER=head\nPBS_EXEC=/opt/pbs\nPBS_HOME=/var/spool/pbs\n"


def draws():
    return map(random.Random, range(500))


def random_values(draw):
    def word():
        return "".join(draw.choices(["a", "Z", "é", "0", ".", "=", "-", "a b", "a#"], k=4))

    required = {"PBS_SERVER": word(), "PBS_EXEC": f"/{word()}", "PBS_HOME": f"/{word()}/{word()}"}
    return required | draw.choice([{}, {"PBS_START_MOM": "1"}, {"PBS_SCP": word()}])


def written(draw, values):
    def one_of(*choices):
        return draw.choice(choices)

    lines = []
    for key, value in draw.sample(list(values.items()), len(values)):
        lines += one_of([], [""], [" \t"], [f"# {key}=old"], [f"#{key}='"], [f"export {key}"])
        quote, name = one_of("", "'", '"'), one_of(key, key.lower(), key.title())
        before, after = one_of("", "\t", "export "), one_of("", "  ", " # it's $x", '\t# "a"')
        lines.append(f"{before}{name}{one_of('=', ' = ')}{quote}{value}{quote}{after}")
    ending = one_of("\n", "\r\n", "\r")
    return one_of("", "\ufeff") + ending.join(lines) + one_of("", ending)


def parse(text, **environment):
    return conf.parse("pbs.conf", text, environment)


def test_spelling_does_not_change_the_values():
    for draw in draws():
        values = random_values(draw)
        text = written(draw, values)
        parsed = parse(text)
        assert parsed.values == values, text
        # PBS's own commands read only plain lines, and must get the rest from the environment.
        plain = {line.rstrip() for line in text.splitlines()}
        for key, value in values.items():
            assert f"{key}={value}" in plain or parsed.client_environment()[key] == value


def test_the_environment_wins():
    for draw in draws():
        in_file, in_environment = random_values(draw), random_values(draw)
        parsed = parse(written(draw, in_file), **in_environment)
        assert parsed.values == in_file | in_environment
        assert parsed.client_environment().items() >= in_environment.items()


def test_any_text_gives_an_absolute_home_or_an_error_that_names_the_file():
    pieces = [*"'\"\\$`#;=\n\r ///x\udcff", "PBS_HOME=", "export "]
    for draw in draws():
        text = "".join(draw.choices(pieces, k=draw.randrange(8)))
        try:
            home = parse(CLEAN.replace("PBS_HOME", "OTHER") + "PBS_HOME=" + text).values["PBS_HOME"]
        except OSError as error:
            assert "pbs.conf" in str(error)
        else:
            assert home.startswith("/") and not {"\n", "\r"} & set(home)


def test_empty_variables_and_a_jobs_own_do_not_override():
    parsed = parse(CLEAN, PBS_HOME="", PBS_JOBID="1.head", PBS_O_HOME="/home/a", HOME="/root")
    assert parsed.values == parse(CLEAN).values and parsed.overrides == {}


@pytest.mark.parametrize(
    "value",
    ["$(touch ran)", "`touch ran`", '"/a$(touch ran)"', "/a; touch ran", "/a >ran", "$PREFIX/pbs"],
)
def test_shell_text_is_never_executed(tmp_path, monkeypatch, value):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(OSError, match="line 4: PBS_MOM_HOME needs a shell"):
        parse(f"{CLEAN}PBS_MOM_HOME={value}\n")
    assert parse(f"{CLEAN}PBS_SCP={value}\ntouch ran\n").values == parse(CLEAN).values
    assert parse(f"{CLEAN}PBS_MOM_HOME={value}\n", PBS_MOM_HOME="/m").values["PBS_MOM_HOME"] == "/m"
    assert os.listdir(tmp_path) == []


def test_the_last_of_two_plain_lines_counts():
    assert parse(CLEAN + "PBS_HOME=/new\n").values["PBS_HOME"] == "/new"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "does not set PBS_EXEC"),
        (CLEAN.replace("/var/spool/pbs", "").encode(), "does not set PBS_HOME"),
        (CLEAN.replace("/var/spool", "~").encode(), "PBS_HOME must be an absolute path"),
        (
            CLEAN.replace("/opt/pbs", "\u201c/opt/pbs\u201d").encode(),
            "PBS_EXEC must be an absolute",
        ),
        (CLEAN.encode() + b"export PBS_HOME=/other\n", "line 4: PBS_HOME is set twice"),
        (CLEAN.encode("utf-16"), "UTF-16"),
        (CLEAN.encode() + b"#" * (1 << 20), "over 1 MB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unusable_file_names_the_cause(tmp_path, monkeypatch, content, message):
    (tmp_path / "pbs.conf").write_bytes(content)
    monkeypatch.setattr(os, "environ", {"PBS_CONF_FILE": str(tmp_path / "pbs.conf")})
    with pytest.raises(OSError, match=message):
        conf.load()

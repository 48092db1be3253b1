"""Names the word that was mistyped. argparse often blames the one after it."""

from __future__ import annotations

import re
from argparse import REMAINDER, ArgumentParser

from pbsreset.spelling import hint


def first_unknown(top: ArgumentParser, words: list[str]) -> str | None:
    """A message about the first option or command that does not exist, if there is one."""
    parser, remaining = top, iter(words)
    for word in remaining:
        options, commands = parser._option_string_actions, _commands(parser)
        name, has_value, _ = word.partition("=")
        if name in options:
            if options[name].nargs != 0 and not has_value:
                next(remaining, None)
        elif word == "--":
            break
        elif re.match(r"-(-|[^\d.])|[\u2013\u2014]", word):
            if all(f"-{letter}" in options for letter in word[1:]):
                continue
            return _unknown_option(top, parser, name)
        elif word in commands:
            parser = commands[word]
        elif commands:
            return _unknown_command(parser, word)
        elif any(action.nargs == REMAINDER for action in parser._actions):
            break
    return None


def _commands(parser: ArgumentParser) -> dict[str, ArgumentParser]:
    return next((one.choices for one in parser._actions if isinstance(one.choices, dict)), {})


def _unknown_option(top: ArgumentParser, parser: ArgumentParser, name: str) -> str:
    if name in top._option_string_actions:
        return f"{name} does not go with {parser.prog.partition(' ')[2]}; see {parser.prog} --help"
    meant = _nearest(parser, name) or f"; see {parser.prog} --help"
    return f"there is no option {name}{meant}"


def _unknown_command(parser: ArgumentParser, word: str) -> str:
    choices = ", ".join(_commands(parser))
    return f"{parser.prog} has no command {word!r}{_nearest(parser, word) or f'; it has {choices}'}"


def _nearest(parser: ArgumentParser, word: str) -> str:
    """Compare without dashes, so that `--status`, `dry-run` and `wipe` find their right form."""
    from pbsreset.core import registry

    forms = {}
    if "--strategy" in parser._option_string_actions:
        forms = {name: f"--strategy {name}" for name in registry.strategies(lambda warning: None)}
    for name, command in _commands(parser).items():
        forms |= {action: f"{name} {action}" for action in _commands(command)}
    options = {option.lstrip("-"): option for option in parser._option_string_actions}
    commands = {name: name for name in _commands(parser)}
    bare = word.lstrip("-\u2013\u2014")
    # Where an option and a command have one name, take the kind that was typed.
    forms |= options | commands if bare == word else commands | options
    return hint(bare, forms, shown=forms)

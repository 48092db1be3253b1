"""How a daemon was started, as far as its process shows."""

from typing import Any, Dict, List, NamedTuple, Optional, Sequence

from pbsreset.toolkit.onhost.managers import Service
from pbsreset.toolkit.onhost.traits import Identity, Traits


class Startup(NamedTuple):
    traits: Traits
    identity: Identity
    options: List[str]
    """Its command line, without the program."""
    environment: Optional[Dict[str, str]]
    """None if it is not ours to see."""
    service: Optional[Service]


def from_json(row: Sequence[Any]) -> Startup:
    traits, identity, options, environment, service = row
    had = Traits(*traits)
    # Make the pair a tuple again: as the list that JSON gives, it would equal no process's.
    had = had._replace(policy=(had.policy[0], had.policy[1]))
    return Startup(had, Identity(*identity), options, environment, service and Service(*service))

"""A routing queue stays enabled when its destinations are unset, but cannot be enabled without."""

from collections.abc import Mapping

from pbsreset.toolkit.configuration import name_of

DESTINATIONS = "route_destinations"


def leads_nowhere(queue: Mapping[str, str]) -> bool:
    return queue.get("queue_type") == "Route" and DESTINATIONS not in queue


def with_a_destination(section: str, queue: Mapping[str, str]) -> dict[str, str]:
    """Its attributes for as long as it takes to enable it. It routes to itself."""
    return {**queue, DESTINATIONS: name_of(section)}

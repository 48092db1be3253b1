"""Drivers that load and inspect a scheduler with its own commands, never with pbsreset's code."""

_SHAPES = {"htcondor": {"cpus": 110}, "slurm": {"cpus": 110, "accounting": False}}
_WHOLE_CLUSTER = {"cpus": 40, "nodes": 3}


def shape_of(scheduler, is_cluster):
    """What a private scheduler must have from its start, since the lab cannot add it later."""
    return _WHOLE_CLUSTER if is_cluster else _SHAPES.get(scheduler, {})

"""Drivers that load and inspect a scheduler with its own commands, never with pbsreset's code."""

SHAPES = {"htcondor": {"cpus": 110}, "slurm": {"cpus": 110, "accounting": False}}
"""What a private scheduler must have from its start, if the lab cannot add it later."""

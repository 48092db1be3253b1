"""Drivers that load and inspect a scheduler with its own commands, never with pbsreset's code."""

CPUS = {"htcondor": 110, "slurm": 110}
"""What a private scheduler must claim from its start, if the lab cannot add any later."""

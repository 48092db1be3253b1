"""Drivers that load and inspect a scheduler with its own commands, never with pbsreset's code."""

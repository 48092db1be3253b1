"""Baselines as text files that a person can edit, and that suit any host."""

"""Saved configurations: their store, their differences, and their form as a text file."""

"""Resets for test frameworks."""

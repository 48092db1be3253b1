"""Throw-away hosts, made of Linux namespaces."""

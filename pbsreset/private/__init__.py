"""Schedulers and hosts that last for one test run. docs/private.md describes them."""

"""Speeds up PTL, OpenPBS's test framework. docs/ptl.md is its manual.

The drop-in runs inside pbs_benchpress: `dropin` patches PTL to call `resets`.
The runner, `pbsreset ptl`, begins in `run`. Each of its `workers` starts a `benchpress` on
isolated hosts, and leads it through the `agent` that is loaded there.
"""

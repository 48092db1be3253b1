"""Speeds up PTL, OpenPBS's test framework. docs/ptl.md is its manual.

The drop-in runs inside pbs_benchpress: `dropin` patches PTL to call `resets`.

The runner, `pbsreset ptl`, begins in `run`. It finds the tests (`sources`) and queues them
(`planning`). Each of its `workers` has a `benchpress` on isolated hosts, which the `launcher`
starts there, and leads it from test to test through the `agent`.
"""

"""Times pbsreset beside the other ways to reset a scheduler. docs/benchmark.md has the method."""

"""`pbsreset ptl`: runs PTL on isolated hosts. docs/ptl.md describes it."""

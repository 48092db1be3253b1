"""What every scheduler plugin would otherwise write itself. docs/toolkit.md lists it."""

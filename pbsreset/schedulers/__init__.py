"""One package per scheduler: all that knows a command or a path."""

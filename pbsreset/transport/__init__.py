"""Deadlines, signals, commands, this machine and other hosts. It knows no scheduler."""

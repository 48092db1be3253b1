"""The parts of the HTCondor plugin that also run on the other execution hosts."""

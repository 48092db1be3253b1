"""The parts of the Torque plugin that also run on the other execution hosts."""

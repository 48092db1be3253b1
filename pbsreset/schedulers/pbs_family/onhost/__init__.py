"""The parts that also run on the other execution hosts."""

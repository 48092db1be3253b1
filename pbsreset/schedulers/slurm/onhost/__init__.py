"""The parts of the Slurm plugin that also run on the other execution hosts."""

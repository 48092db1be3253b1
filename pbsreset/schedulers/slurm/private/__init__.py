"""A private Slurm for any user: its configuration files, and its start."""

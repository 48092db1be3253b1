"""A small private imitation of OpenPBS, made of real processes."""

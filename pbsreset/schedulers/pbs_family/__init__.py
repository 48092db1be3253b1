"""What OpenPBS and Torque have in common, from their common ancestor."""

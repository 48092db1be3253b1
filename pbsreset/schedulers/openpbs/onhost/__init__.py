"""What is done on each OpenPBS host. The rules of pbsreset.onhost apply."""

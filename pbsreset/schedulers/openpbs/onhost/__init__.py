"""What is done on each OpenPBS host. The rules of pbsreset.toolkit.onhost apply."""

"""Commands, this machine and other hosts: the only users of sh, psutil and ClusterShell."""

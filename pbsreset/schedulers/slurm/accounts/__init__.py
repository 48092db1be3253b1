"""What slurmdbd holds for this cluster: associations, accounts, users and QOS."""

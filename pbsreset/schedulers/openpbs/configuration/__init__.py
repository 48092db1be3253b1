"""Reading, comparing and putting back OpenPBS's configuration."""

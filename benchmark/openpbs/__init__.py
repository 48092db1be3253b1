"""The benchmark on a real OpenPBS. Only worker.py imports the product, to time it."""

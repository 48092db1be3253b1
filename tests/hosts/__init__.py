"""Tests on a real OpenPBS with further execution hosts."""

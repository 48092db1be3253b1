"""Tests that need no scheduler, or only the stand-in."""

"""What holds for every scheduler and for the stand-in. These tests use only labs.base.Lab."""

"""The switch for PTL: pbs_benchpress --user-plugins pbsreset.testing.ptl=DropIn"""

from pbsreset.ptl.dropin import DropIn

__all__ = ["DropIn"]

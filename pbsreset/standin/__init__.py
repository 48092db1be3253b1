"""A small private imitation of OpenPBS, made of real processes, for the demo and the tests.

Only `installation`, `demo`, `keeper` and `tags` are for importing. The rest runs from a copy of
this package in the stand-in's own PBS_EXEC/lib, with only the standard library and the toolkit's
`onhost`.
"""

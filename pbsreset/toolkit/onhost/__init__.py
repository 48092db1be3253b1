"""Work done on each host: called directly here, and sent as source text to other hosts.

A PBS host is only sure to have Python 3.6, so code in an `onhost` package uses that version's
standard library and other `onhost` modules, nothing else. Arguments and results cross as JSON,
and a result gets back the type that its function's annotation names. A failure that the user
should read is an OSError.
"""

"""OpenPBS's baselines.

`reading` takes the configuration from the server, and `attributes` says what counts as equal.
`planner` works out the requests to the server, `daemons` the signals and restarts, and
`configurator` carries out both. Only export and import use `new_installation` and `import_checks`.
"""

"""The built-in strategies. They load through entry points, as anyone else's do."""

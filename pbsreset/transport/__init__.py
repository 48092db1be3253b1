"""How work reaches another process, in time: channels, hosts, commands and deadlines."""

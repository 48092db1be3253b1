"""The pytest plugin. It does nothing until a test or a setting asks for it."""

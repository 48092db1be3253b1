"""The pbsreset command."""

"""File, console, CSV and process utilities."""

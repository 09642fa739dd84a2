"""A file for each command, which turns its flags into calls and prints the outcome. `usage.py` is their table."""

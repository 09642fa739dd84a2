"""The commands, the Python functions that do the same work, and what they share (`job.py` and `usage.py`)."""

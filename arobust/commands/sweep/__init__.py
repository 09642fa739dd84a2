"""The `sweep` command: trains and evaluates many runs, and writes their joint report."""

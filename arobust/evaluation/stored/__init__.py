"""Evaluations that are kept in a workdir: running and resuming them, checking that they still hold, verifying them."""

"""Compiles a config's programs for H100s on a machine that has none, and counts what the compiler made of them."""

"""Measurements of speed and strength. Run each from the checkout, as `python -m benchmarks.<name>`."""

"""Checks and times arobust on a GPU or TPU, with no network and no data: `python -m benchmarks.accelerator`."""

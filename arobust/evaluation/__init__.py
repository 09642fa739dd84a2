"""Measures robust accuracy.

A suite (`suites/`) lists columns, each of which is one reported accuracy. A column is
a sequence of stages, and a stage runs one attack on the examples that are still unbroken. `evaluator.py` walks through
them, `engine/` batches and judges the attacks' trials, and `diagnostics.py` gives reasons to doubt the outcome.
"""

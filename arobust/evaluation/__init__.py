"""Suites of attacks, the driver that batches and judges them, diagnostics, and results."""

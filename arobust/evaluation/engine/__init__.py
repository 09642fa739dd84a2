"""Runs attacks in batches, judges the images that they propose, and records the outcome."""

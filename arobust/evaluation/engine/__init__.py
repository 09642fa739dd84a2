"""The machinery that runs attacks in batches, judges their images and records the outcome."""

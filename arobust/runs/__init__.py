"""A run's files on disk or in a bucket. No other package spells their names or knows their formats.

`provenance.py` and `results.py` define the main JSON files, and `migrations.py` upgrades those of earlier releases.
"""

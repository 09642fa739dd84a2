"""A run's files on disk or in a bucket. No other package spells their names or knows their formats.

`records.py` defines the fields of results.json and the other JSON files.
"""

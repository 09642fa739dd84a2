"""A run's files on disk or in a bucket. No other package spells their names or knows their formats."""

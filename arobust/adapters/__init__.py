"""Gives every kind of model one interface, `classifier.Classifier`. `kinds.py` has the table of those kinds."""

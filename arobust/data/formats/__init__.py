"""Readers of the ways in which images are stored: class folders, .npz, tar and tensorflow-datasets.

To add a format, write its reader here, and call it from the data set that uses it (`datasets/custom.py` for a user's
own images).
"""

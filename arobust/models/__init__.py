"""Holds the networks: one file for each family, built from `layers` and named in the table of `zoo`.

In these files, "the paper" is the study of architectures that arobust reproduces. Its authors published no model files,
so "the source" of a network is the public PyTorch implementation whose parameter count matches the paper's. Where a
class takes `small`, true selects the form for 32 px images.
"""

"""Provides test sets under the 15 common corruptions, read from the official files or regenerated.

Hendrycks and Dietterich, "Benchmarking Neural Network Robustness to Common Corruptions and Perturbations", 2019.
"""

# ruff: noqa: F401 (the imports are what the package offers)
from arobust.data.corruptions.loading import REGENERATED, Corrupted, find
from arobust.data.corruptions.severities import NAMES, SEVERITIES

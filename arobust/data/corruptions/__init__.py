"""The 15 common corruptions of Hendrycks and Dietterich, "Benchmarking Neural Network Robustness to Common
Corruptions and Perturbations" (2019): read from the official files, or regenerated.
"""

from arobust.data.corruptions.loading import Corrupted, find
from arobust.data.corruptions.severities import NAMES, SEVERITIES

__all__ = ["NAMES", "SEVERITIES", "Corrupted", "find"]

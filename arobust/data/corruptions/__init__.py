"""The 15 common corruptions of Hendrycks and Dietterich, "Benchmarking Neural Network Robustness to Common
Corruptions and Perturbations" (2019): read from the official files, or regenerated.
"""

from arobust.data.corruptions.sources import Corrupted, find
from arobust.data.corruptions.table import NAMES, SEVERITIES

__all__ = ["NAMES", "SEVERITIES", "Corrupted", "find"]

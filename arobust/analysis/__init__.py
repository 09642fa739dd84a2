"""Measures a network's weights: their sparsity and norms, and the paper's Theorem 1."""

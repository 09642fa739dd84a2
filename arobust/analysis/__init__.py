"""What a network's weights say: their sparsity and norms, and the paper's Theorem 1."""

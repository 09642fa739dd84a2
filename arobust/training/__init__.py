"""Trains a network: the losses (objectives), the optimizer, the compiled step, and the loop with its checkpoints."""

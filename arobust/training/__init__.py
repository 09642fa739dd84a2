"""Objectives, the optimizer, the compiled step, the loop and its checkpoints."""

"""Makes the models that users bring callable in one way: from NHWC pixels in [0, 1] to logits."""

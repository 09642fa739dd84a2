"""Computes convolutions and matrix products in the way that is fastest on each platform, for any network."""

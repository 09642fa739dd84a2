"""Building a run's network, loading weights into it, and exporting them."""

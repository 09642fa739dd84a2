"""The networks: one file per family, over the shared `layers`, named in the table of `zoo`."""

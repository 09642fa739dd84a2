"""Config keys and their ranges, config files, each data set's recipe, the paper's experiments, and the studies."""

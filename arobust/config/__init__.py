"""Config keys and their ranges, config files, each data set's recipe, and the paper's studies."""

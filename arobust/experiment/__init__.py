"""Where names become objects: recipes, configs and their validation, the run directory, and the jobs."""

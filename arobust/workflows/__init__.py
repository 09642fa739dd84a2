"""What the commands and the Python functions share: preparing a job, training it, evaluating it and reporting."""

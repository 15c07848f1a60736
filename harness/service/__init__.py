"""The HTTP service: routes.py accepts jobs into database.py, and runner.py takes them to the pipeline."""

"""The first files of a new problem or solution."""

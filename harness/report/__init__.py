"""Tables and comparisons, from stored results only."""

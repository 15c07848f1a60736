"""Records, errors and the wire format. Standard library only."""

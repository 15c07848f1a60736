"""Judges one file each time it is saved."""

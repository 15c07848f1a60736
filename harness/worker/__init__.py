"""Runs one candidate and exits. Launched, never imported."""

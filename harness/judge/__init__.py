"""Holds the reference and gives verdicts. Launched, never imported; runs no candidate code."""

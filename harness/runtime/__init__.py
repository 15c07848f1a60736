"""What the judge and the worker must do alike. Imports torch."""

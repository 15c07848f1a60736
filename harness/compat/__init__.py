"""Stand-ins for other harnesses' APIs."""

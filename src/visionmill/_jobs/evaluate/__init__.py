"""The `evaluate` job."""

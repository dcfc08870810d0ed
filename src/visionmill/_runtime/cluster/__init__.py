"""The Ray executor. No other package knows of Ray."""

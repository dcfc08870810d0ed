"""The replay pool."""

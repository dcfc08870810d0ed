"""Errors, storage, executors and randomness: what every other layer stands on."""

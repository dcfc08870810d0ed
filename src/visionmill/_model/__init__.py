"""The sample: pictures and their labels."""

"""The optional C library. All that it does is also done without it, more slowly."""

"""Clips: finding them, decoding their frames, tracking people, and choosing windows."""

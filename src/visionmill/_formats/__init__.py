"""Dataset layouts: files to samples, and back."""

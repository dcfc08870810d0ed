"""One file's bytes to arrays or text, and back."""

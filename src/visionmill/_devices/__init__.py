"""The torch backend: tracks lowered to tables of numbers, which a device carries out."""

"""What the readers share. A format subclasses `PerPictureReader` or `CollectedReader`."""

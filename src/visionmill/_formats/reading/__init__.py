"""What the readers share. A format subclasses `PerPictureReader` or `CollectedReader`."""


def __getattr__(name: str) -> object:
    if name != "AnnotationReader":
        raise AttributeError(name)
    from visionmill._formats.reading.annotated import AnnotationReader

    return AnnotationReader

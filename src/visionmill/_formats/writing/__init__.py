"""What the writers share. A format subclasses `Writer` or `CollectingWriter`."""

from visionmill._formats.writing.collecting import PARTS_FOLDER, CollectingWriter, Parts, parts_of
from visionmill._formats.writing.rows import Row, rounded, rows_of, usual_point_names
from visionmill._formats.writing.writer import Output, Target, Writer, Written, name_pattern

__all__ = [
    "PARTS_FOLDER",
    "CollectingWriter",
    "Output",
    "Parts",
    "Row",
    "Target",
    "Writer",
    "Written",
    "name_pattern",
    "parts_of",
    "rounded",
    "rows_of",
    "usual_point_names",
]

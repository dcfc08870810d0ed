"""The formats, and telling which one a source is in."""

from __future__ import annotations

from importlib import import_module

from visionmill._codecs.documents import decode_json, decode_xml
from visionmill._formats.base import Format, Reader
from visionmill._formats.pairs.layouts import LAYOUTS, refuse_unread_pairs, sight_pairs
from visionmill._formats.plain_pictures import labels_beside
from visionmill._formats.source import Source
from visionmill._formats.writing import Target, Writer
from visionmill._runtime.errors import InputError, UsageError, suggest, warning

# Name: its module, and the extensions without which it is not even imported; none for any.
_FORMATS: dict[str, tuple[str, tuple[str, ...]]] = {
    "pack": ("pack", ("parquet",)),
    "yolo": ("yolo.format", ("txt",)),
    "coco": ("coco.format", ("json",)),
    "voc": ("voc", ("xml",)),
    "cvat": ("cvat", ("xml",)),
    "labelme": ("labelme", ("json",)),
    "labelme-xml": ("labelme_xml", ("xml",)),
    "label-studio": ("label_studio", ("json",)),
    "createml": ("createml", ("json",)),
    "dota": ("dota", ("txt",)),
    "kitti": ("kitti", ("txt",)),
    "mot": ("mot", ("txt",)),
    "csv": ("box_csv", ("csv", "tsv")),
    "open-images": ("open_images", ("csv",)),
    "tfrecord": ("tfrecord", ()),
    # These are taken, in this order, only if nothing above is found.
    "coco-results": ("coco.results", ("json",)),
    "folders": ("class_folders", ()),
    "pictures": ("plain_pictures", ()),
}
_FALLBACKS = ("coco-results", "folders", "pictures")
_OWN_FOLDERS = {"SegmentationClass": "voc", "labelTxt": "dota", "label_2": "kitti"}
_UNREAD_LABELS = ("jsonl", "ndjson", "odgt", "mat", "xlsx")
_ARCHIVES = ("zip", "tar", "gz", "tgz", "7z", "rar")
_OTHER_NAMES = {
    "pascal-voc": "voc",
    "darknet": "yolo",
    "openimages": "open-images",
    "labelstudio": "label-studio",
    "tfrecords": "tfrecord",
    "box-csv": "csv",
    **dict.fromkeys(("imagefolder", "class-folders", "class-per-folder"), "folders"),
    **dict.fromkeys(("images", "plain"), "pictures"),
}


def format_name(name: str) -> str:
    usual = str(name).strip().lower().replace("_", "-")
    usual = _OTHER_NAMES.get(usual, usual)
    if usual not in _FORMATS and usual not in LAYOUTS:
        raise UsageError(f"there is no format '{name}'; {suggest(name, [*_FORMATS, *LAYOUTS])}")
    return usual


def can_write(name: str) -> bool:
    return _load(name).write is not None


def make_writer(target: Target) -> Writer:
    write = _load(target.format).write
    if write is None:
        others = ", ".join(filter(can_write, _FORMATS))
        raise UsageError(f"{target.format} is only read; these are written: {others}")
    return write(target)


def read_source(source: Source) -> Reader:
    asked = source.options.format
    return _load(format_name(asked) if asked else _detect(source)).read(source)


def _load(name: str) -> Format:
    if name in LAYOUTS:
        from visionmill._formats.pairs.reader import PairReader

        return Format(lambda source: [], lambda source: PairReader(source, name))
    found: Format = import_module(f"visionmill._formats.{_FORMATS[name][0]}").FORMAT
    return found


def _evidence(name: str, source: Source) -> list[str]:
    extensions = _FORMATS[name][1]
    if extensions and source.by_extension.keys().isdisjoint(extensions):
        return []
    return list(_load(name).find(source))


def _detect(source: Source) -> str:
    if source.file and source.file.lower().endswith((".yaml", ".yml")):
        return "yolo"
    candidates = (name for name in _FORMATS if name not in _FALLBACKS)
    found = {name: files[0] for name in candidates if (files := _evidence(name, source))}
    if (pairs := sight_pairs(source)) and pairs.has_truth:
        found[pairs.layout] = pairs.file
    listed = ", ".join(f"{name} ('{file}')" for name, file in found.items())
    if (
        len(found) > 1
        and "tfrecord" in found
        and not (source.has_pictures or source.options.images)
    ):
        cause = f"it holds {listed}; the records are read, as only they can hold pictures"
        source.problems.append(warning("second-format", source.storage.address(), cause))
        return "tfrecord"
    if len(found) > 1:
        cause = f"it holds labels in several formats: {listed}; choose one with --format"
        raise UsageError(cause, file=source.storage.address(), kind="ambiguous-format")
    if found:
        return next(iter(found))
    if not (source.file or source.options.still_arriving) and (name := _by_folder_names(source)):
        return name
    if pairs:
        return pairs.layout
    if not (source.file or source.options.still_arriving):
        refuse_unread_pairs(source)
    for name in _FALLBACKS:
        if not source.options.still_arriving and _evidence(name, source):
            if name == "pictures":
                _raise_if_labelled_otherwise(source)
            return name
    if source.file or not source.label_files("txt"):
        _raise_if_malformed(source)
    if source.file:
        cause = "this is in no format that is read; give the dataset's folder, or name its --format"
        raise InputError(cause, file=source.storage.address(source.file), kind="unknown-format")
    if not source.label_files("txt") and (labels := labels_beside(source)):
        above = labels.rpartition("/")[0]
        cause = f"the labels are in '{labels}'; give the folder that holds both, '{above}'"
        raise InputError(cause, file=source.storage.address(), kind="no-labels")
    if not (source.has_pictures or source.options.still_arriving):
        _raise_if_packed(source)
    return "yolo"  # its reader knows best what to say of labels that fit no picture


def _by_folder_names(source: Source) -> str | None:
    """Masks alone, and label files that are all empty, show nothing by their content."""
    names = (folder.rpartition("/")[2] for folder, files in source.tree.items() if files)
    return next(filter(None, map(_OWN_FOLDERS.get, names)), None)


def _raise_if_labelled_otherwise(source: Source) -> None:
    for key in source.label_files(*_UNREAD_LABELS)[:1]:
        cause = "this may hold labels, in no format that is read; if not, use --format pictures"
        raise InputError(cause, file=source.storage.address(key), kind="unknown-format")


def _raise_if_packed(source: Source) -> None:
    for key in () if source.label_files("txt") else source.label_files(*_ARCHIVES)[:1]:
        advice = f"give '{key}' as the source" if key.lower().endswith("zip") else f"unpack '{key}'"
        cause = f"there are no pictures or labels here, but an archive; {advice}"
        raise InputError(cause, file=source.storage.address(), kind="no-pictures")


def _raise_if_malformed(source: Source) -> None:
    """A file may be in no format only because it is empty, cut off or commented."""
    for extension, decode in (("json", decode_json), ("xml", decode_xml)):
        for key in () if source.options.still_arriving else source.label_files(extension)[:1]:
            decode(source.read(key), source.storage.address(key))

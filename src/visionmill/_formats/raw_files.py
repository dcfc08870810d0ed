"""Which of a dataset's files are its pictures, where some are camera files or `.npy` arrays."""

from __future__ import annotations

from typing import NamedTuple

from visionmill._codecs import npy
from visionmill._codecs.pictures import FILE_TYPES, RAW_TYPES, file_type_of_name
from visionmill._formats.picture_index import ASIDE
from visionmill._runtime.errors import Problem, warning
from visionmill._runtime.storage import Storage, fold_name

_RAW_ENDINGS = tuple(f".{ending}" for ending, kind in FILE_TYPES.items() if kind in RAW_TYPES)
_RANK = {"png": 1, "tiff": 1, "camera": 2, "npy": 3}  # with the RAW options, the highest is read
_ARRAYS_TRIED = 20
_LEAST_SIDE = 8


class _File(NamedTuple):
    folder: str
    name: str
    stem: str
    kind: str

    @property
    def key(self) -> str:
        return f"{self.folder}/{self.name}".lstrip("/")


class Walked(NamedTuple):
    tree: dict[str, list[str]]  # each folder's files, but for those left out
    problems: list[Problem]


def walk(storage: Storage, wants_raw: bool) -> Walked:
    """A picture that is there both as RAW and as sRGB counts once: as RAW only if that is asked."""
    tree = dict(storage.walk())
    names = (name for names in tree.values() for name in names)
    if not wants_raw and not any(name.lower().endswith(_RAW_ENDINGS) for name in names):
        return Walked(tree, [])
    files = [
        _File(folder, name, fold_name(name.rpartition(".")[0]), kind)
        for folder, names in tree.items()
        for name in names
        if (kind := file_type_of_name(name)) and (kind in RAW_TYPES or not ASIDE.search(folder))
    ]
    out, remarks = _not_raw(files) if wants_raw else _not_wanted(files, storage)
    gone = {(file.folder, file.name) for file in out}
    for folder in {file.folder for file in out}:
        tree[folder] = [name for name in tree[folder] if (folder, name) not in gone]
    problems = [
        warning(kind, storage.address(), cause.format(f"{len(about):,}", about[0].key))
        for kind, about, cause in remarks
        if about
    ]
    return Walked(tree, problems)


_Choice = tuple[list[_File], list[tuple[str, list[_File], str]]]


def _not_raw(files: list[_File]) -> _Choice:
    best: dict[tuple[str, str], int] = {}
    for file in files:
        place = file.folder, file.stem
        best[place] = max(best.get(place, 0), _RANK.get(file.kind, 0))
    if not any(best.values()):
        return [], []  # each picture then says that it cannot be RAW
    out = [f for f in files if _RANK.get(f.kind, 0) < (best[f.folder, f.stem] or 1)]
    stems = {stem for (_, stem), rank in best.items() if rank}
    alone = [file for file in out if file.stem not in stems]
    return out, [("unread-picture", alone, "{} picture(s), such as '{}', are not RAW: left out")]


def _not_wanted(files: list[_File], storage: Storage) -> _Choice:
    """Arrays beside pictures are mostly depth, features or a trainer's cache."""
    plain = [file for file in files if file.kind not in RAW_TYPES]
    cameras = [file for file in files if file.kind == "camera"]
    arrays = [file for file in files if file.kind == "npy"]
    if not (plain or cameras) and _holds_a_picture(arrays, storage):
        return [], []
    stems, folders = {file.stem for file in plain}, {file.folder for file in plain}
    twins = [file for file in cameras if file.stem in stems]
    alone = [file for file in cameras if file.stem not in stems] if plain else []
    stems |= {file.stem for file in cameras}
    strays = [file for file in arrays if file.folder in folders and file.stem not in stems]
    return twins + arrays, [
        (
            "unread-picture",
            twins + strays,
            "{} RAW file(s), such as '{}', lie beside other pictures and were left out; "
            "--raw reads the RAW files instead",
        ),
        (
            "raw-and-srgb",
            alone,
            "{} picture(s), such as '{}', are RAW and the others are not; the raw recipe makes "
            "all of them so, and --raw reads only these",
        ),
    ]


def _holds_a_picture(arrays: list[_File], storage: Storage) -> bool:
    """A file that is damaged counts as one, so that it is reported and not passed over."""
    for file in arrays[:_ARRAYS_TRIED]:
        try:
            shape = npy.read_header(storage.read(file.key, 0, npy.HEAD_BYTES)).picture_shape
        except npy.NotAPicture:
            continue
        except Exception:  # NumPy's parser raises whatever the damage happens to trip
            return True
        if min(shape[:2]) >= _LEAST_SIDE:
            return True
    return False

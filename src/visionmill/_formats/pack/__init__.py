"""The packed store: tar shards, a Parquet index and a manifest.

`docs/reference/format-rules.md` gives its form.
"""

from __future__ import annotations

import re

from visionmill._formats.base import Format, Reader
from visionmill._formats.source import Source
from visionmill._runtime.errors import InputError

MANIFEST = "pack.json"
FORMAT_NAME = "visionmill-pack"  # in the manifest
UNFINISHED = "the manifest is missing, so the pack is unfinished; run `pack` again"
INDEX_NAME = re.compile(r"index-[0-9a-f]{16}\.parquet")
SHARD_NAME = r"(train|val|test)-\d{6,}-[0-9a-f]{16}\.tar"


def is_pack(source: Source) -> bool:
    """Whether it is plainly one, which is told without listing anything."""
    return source.has_manifest(MANIFEST, FORMAT_NAME)


def refuse_part_of_a_pack(source: Source) -> None:
    """Where there are shards and no pictures, but `is_pack` says no."""
    for key in source.label_files("tar")[:1] if source.file is None else ():
        folder, _, name = key.rpartition("/")
        is_damaged = MANIFEST in source.tree[""]  # the reader will say how
        if re.fullmatch(SHARD_NAME, name) and not (source.has_pictures or is_damaged):
            home = source.storage.address(f"{folder}/.." if folder else "..")
            cause = UNFINISHED if folder == "shards" else f"give the pack's folder, '{home}'"
            raise InputError(cause, file=source.storage.address(), kind="damaged-pack")


def _find(source: Source) -> list[str]:
    return [key for key in source.label_files("parquet") if INDEX_NAME.fullmatch(key)]


def _read(source: Source) -> Reader:
    from visionmill._formats.pack.reader import PackReader

    return PackReader(source.storage, source.options)


FORMAT = Format(_find, _read)

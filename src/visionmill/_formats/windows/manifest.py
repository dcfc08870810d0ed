"""The manifest of a folder of windows: its settings, its clips and its files."""

from __future__ import annotations

import json
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from visionmill._formats.pack import SHARD_NAME
from visionmill._formats.pack.files import crc32c
from visionmill._formats.pack.manifest import File, Shard
from visionmill._formats.pack.values import MALFORMED, dumps
from visionmill._formats.windows import FRAMES, MANIFEST
from visionmill._runtime.errors import InputError, UsageError
from visionmill._runtime.storage import Storage, read_whole

WINDOWS_VERSION = 1
TABLE_NAME = r"(frames|windows)-[0-9a-f]{16}\.parquet"
MEND = "restore it, or delete it and run `windows` again"
_MAX_BYTES = 256 << 20
_Side = Annotated[int, Meta(ge=1, le=1 << 16)]


class TableFile(File, frozen=True):
    name: Annotated[str, Meta(pattern=rf"^{TABLE_NAME}\Z")]


class FrameShard(Shard, frozen=True):
    """A shard of the pack, named from the folder of windows."""

    name: Annotated[str, Meta(pattern=rf"^{FRAMES}/shards/{SHARD_NAME}\Z")]


class ClipRecord(Struct, frozen=True):
    name: str
    content: str  # a digest of its frames' source, so that copies of a clip can be told
    people: str  # where they came from: labels, detections, detector or none


class Manifest(Struct, frozen=True):
    size: tuple[_Side, _Side]
    past: Annotated[list[str], Meta(min_length=1)]  # as typed: "-5", or "-0.5s"
    future: str
    sigma: Annotated[float, Meta(gt=0)]
    decoded: bool
    settings: dict[str, Any]  # the others, for the record
    was_split: bool
    clips: list[ClipRecord]
    frames: TableFile
    windows: TableFile
    shards: list[FrameShard]

    def encode(self) -> bytes:
        body = {"format": "visionmill-windows", "version": WINDOWS_VERSION}
        body |= msgspec.to_builtins(self)
        return json.dumps(body | {"checksum": _checksum(body)}, indent=1).encode() + b"\n"


def read_manifest(storage: Storage) -> Manifest:
    file = storage.address(MANIFEST)
    if storage.stamp(MANIFEST) is None:
        cause = "the manifest is missing, so these windows are unfinished; run the command again"
        raise InputError(cause, file=file, kind="damaged-pack")
    try:
        body = json.loads(read_whole(storage, MANIFEST, _MAX_BYTES))
        if body["version"] > WINDOWS_VERSION:
            cause = f"these windows are of version {body['version']}; upgrade visionmill"
            raise UsageError(cause, file=file, kind="later-version")
        if body.pop("checksum") != _checksum(body):
            raise ValueError("its checksum differs")
        return msgspec.convert(body, Manifest)
    except (*MALFORMED, msgspec.ValidationError) as error:
        cause = f"the manifest is damaged ({error!s:.100}); {MEND}"
        raise InputError(cause, file=file, kind="damaged-pack") from error


def _checksum(body: dict[str, Any]) -> int:
    return crc32c(dumps(body).encode())

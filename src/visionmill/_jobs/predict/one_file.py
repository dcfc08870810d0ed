"""One picture's file as a dataset."""

from __future__ import annotations

from typing import Any

from visionmill._codecs.pictures import MAX_PICTURE_BYTES, AbsentPicture, EncodedPicture
from visionmill._formats.base import TRAIN, Catalogue, Entry, Loaded
from visionmill._jobs.readers import NamedByCatalogue
from visionmill._model.instances import Instances
from visionmill._model.sample import MAIN_VIEW, Sample, View
from visionmill._runtime.arrays import Size
from visionmill._runtime.errors import Problem
from visionmill._scenes.files import File


class OnePicture(NamedByCatalogue):
    """A `Reader`."""

    format = "pictures"
    has_pictures = True
    doubt: str | None = None
    settings: Any = None

    def __init__(self, file: File) -> None:
        self._file, self.storage, self.catalogue = file, file.folder, Catalogue()
        self.entries = [Entry(file.name, (TRAIN,), (file.name,), False)]
        self.problems: list[Problem] = []
        self.folders: list[str] = []

    def stamp(self, entry: Entry) -> str:
        return str(self._file.stamp())

    def read(self, entry: Entry) -> list[bytes]:
        return [self._file.read(MAX_PICTURE_BYTES)]

    def parse(self, entry: Entry, contents: list[bytes]) -> Loaded:
        picture = EncodedPicture(contents[0], self._file.address)
        return Loaded(Sample(entry.key, {MAIN_VIEW: View(picture)}), picture, [])


class SceneLabels(OnePicture):
    """A scene's objects without its pixels, which are too many to copy."""

    has_pictures = False

    def __init__(
        self, file: File, size: Size, objects: Instances, catalogue: Catalogue, settings: Any
    ) -> None:
        super().__init__(file)
        self._size, self._objects = size, objects
        self.catalogue, self.settings = catalogue, settings

    def read(self, entry: Entry) -> list[bytes]:
        return [b"", self._objects.boxes.tobytes()]

    def parse(self, entry: Entry, contents: list[bytes]) -> Loaded:
        picture = AbsentPicture(self._file.address, self._size)
        return Loaded(Sample(entry.key, {MAIN_VIEW: View(picture, self._objects)}), picture, [])

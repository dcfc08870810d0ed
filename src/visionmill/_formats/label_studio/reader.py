"""Label Studio's tasks: which picture each is, and which of its annotations count."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from visionmill._codecs.documents import decode_json
from visionmill._codecs.pictures import file_type_of_name
from visionmill._formats.annotation import Annotation, Note, broken, fault_of
from visionmill._formats.label_studio.regions import add_results
from visionmill._formats.reading.census import Census
from visionmill._formats.reading.collected import CollectedReader
from visionmill._formats.source import Source
from visionmill._runtime.errors import InputError, excerpt

_UPLOAD_PREFIX = re.compile(r"[0-9a-f]{8}-(?=.)")


class LabelStudioReader(CollectedReader):
    format = "label-studio"
    extensions = ("json",)
    signature = re.compile(
        rb'(?s)\A(?=(```\w*)?\s*[\[{])(?:(?=.*?"(annotations|completions|predictions)"\s*:\s*\[)'
        rb'(?=.*?"(from_name|was_cancelled|completed_by|total_annotations)"\s*:)'
        rb'|(?=.*?"annotation_id"\s*:)(?=.*?"(original_width|lead_time)"\s*:))'
    )

    def _decode(
        self, source: Source, content: bytes, key: str, census: Census
    ) -> Iterator[Annotation]:
        file = self.storage.address(key)
        tasks = decode_json(content, file)
        tasks = tasks if isinstance(tasks, list) else [tasks]
        if any(isinstance(task, dict) and "annotation_id" in task for task in tasks):
            cause = "Label Studio's JSON-MIN is not read; export the project as JSON"
            raise InputError(cause, file=file, kind="unknown-format")
        places: dict[str, str] = {}
        unlabelled = []
        for at, task in enumerate(tasks, 1):
            place = f"task {excerpt(task.get('id', at) if isinstance(task, dict) else at)}"
            try:
                annotation = Annotation(_picture(task, source, key, file, place), in_shares=True)
            except InputError as error:
                self.problems.append(error.problem)
                continue
            try:
                if not (chosen := _chosen(task, annotation, file, place)):
                    unlabelled.append(place)
                    continue
                if annotation.picture in places:
                    cause = (
                        f"{places[annotation.picture]} is for the same picture; keep one of them"
                    )
                    raise broken(cause, file, place, "second-label")
                for each in chosen:
                    by = each.get("completed_by") if len(chosen) > 1 else None
                    by = by.get("id") if isinstance(by, dict) else by
                    add_results(annotation, each.get("result"), by, file, place)
            except InputError as error:
                annotation.fault = fault_of(error)
            places[annotation.picture] = place
            yield annotation
        if unlabelled:
            cause = (
                f"{len(unlabelled)} task(s), such as {unlabelled[0]}, were skipped or have no "
                "annotation yet, and were left out; drafts and predictions are not read"
            )
            self._warn("missing-label", key, cause)


def _picture(task: Any, source: Source, key: str, file: str, place: str) -> str:
    data = task.get("data") if isinstance(task, dict) else None
    texts = {k: v for k, v in data.items() if isinstance(v, str)} if isinstance(data, dict) else {}
    found = {text for text in texts.values() if file_type_of_name(text.partition("?")[0])}
    named = [texts[name] for name in ("image", "img", "ocr") if name in texts]
    if len(given := named[:1] or list(found or texts.values())) != 1 or not given[0].strip():
        raise broken("its data does not name exactly one picture", file, place)
    path = unquote(given[0].partition("?d=")[2]) or given[0].partition("?")[0]
    folder, slash, name = path.rpartition("/")
    if (prefix := _UPLOAD_PREFIX.match(name)) and source.pictures.keys:
        with contextlib.suppress(InputError):  # several fit, which the pairing will say
            if source.pictures.find(path, key) is None:
                return folder + slash + name[prefix.end() :]
    return path


def _chosen(task: Any, annotation: Annotation, file: str, place: str) -> list[dict[str, Any]]:
    """The ground truth, if any is marked so; else everyone's work, as nothing ranks it."""
    given = task.get("annotations", task.get("completions")) or []
    if not isinstance(given, list) or not all(isinstance(each, dict) for each in given):
        raise broken("its annotations are not a list of records", file, place)
    done = [each for each in given if not (each.get("was_cancelled") or each.get("skipped"))]
    chosen = [each for each in done if each.get("ground_truth") is True] or done
    if len(chosen) < len(given):
        count = len(given) - len(chosen)
        cause = f"{count} annotation(s), cancelled or not the ground truth, were left out"
        annotation.notes.append(Note("unread-label", cause, place))
    if len(chosen) > 1:
        cause = (
            f"its {len(chosen)} annotations were joined, so an object may be there twice; to use "
            "only one, mark it as the ground truth"
        )
        annotation.notes.append(Note("second-label", cause, place))
    return chosen

"""Text and YAML, in the encodings that editors and Windows tools save."""

from __future__ import annotations

import codecs
import contextlib
import re
from typing import Any

import yaml

from visionmill._runtime.errors import InputError

MAX_YAML_BYTES = 4 << 20
MAX_YAML_DEPTH = 40
MAX_YAML_VALUES = 500_000

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_TAB_INDENT = re.compile(r"(?m)^ *\t[ \t]*")
_FENCE = re.compile(r"(?m)^```\w* *$")
_BaseLoader: Any = getattr(yaml, "CBaseLoader", yaml.BaseLoader)

Place = tuple[str | int, ...]


def decode_text(content: bytes, file: str) -> str:
    """Text with `\\n` line ends, from UTF-8, UTF-16, UTF-32 or Windows-1252."""
    encoding = next((name for mark, name in _MARKS if content.startswith(mark)), "utf-8")
    if encoding == "utf-8" and content[:2].count(0) == 1:  # UTF-16 without a mark
        encoding = "utf-16-le" if content[0] else "utf-16-be"
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        if encoding != "utf-8":
            raise InputError(f"the {encoding} text is cut off or damaged", file=file) from error
        text = content.decode("cp1252", "replace")
    if "\0" in text:
        raise InputError("this is not a text file: it holds zero bytes", file=file)
    # Joining files leaves marks in the middle; DOS tools end a file with Ctrl-Z.
    text = text.replace("\ufeff", "").replace("\xa0", " ").replace("\u200b", "").rstrip("\x1a")
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    return _FENCE.sub("", text) if text.startswith("```") else text  # pasted from Markdown


class YamlDocument:
    """A YAML file as dicts, lists, strings and None, with the line of every value.

    Scalars stay as they were typed, so a class named `no` or `007` keeps its name. No tag
    constructs anything.
    """

    def __init__(self, content: bytes, file: str) -> None:
        self.file = file
        self._lines: dict[Place, int] = {}
        text = re.sub(r"(?m)^[ \t]+(?=#|$)", "", decode_text(content, file))
        tab = _TAB_INDENT.search(text)
        if tab is None:
            self.value: Any = self._parse(text)
            return
        # YAML forbids indenting with tabs. That is let pass if every usual width means the same.
        readings = []
        for width in (2, 4, 8):
            with contextlib.suppress(InputError):
                readings.append((self._parse(_with_spaces(text, width)), self._lines))
        if not readings or any(value != readings[0][0] for value, _ in readings):
            line = text.count("\n", 0, tab.start()) + 1
            raise InputError("this line is indented with a tab; use spaces", file=file, line=line)
        self.value, self._lines = readings[0]

    def line(self, *place: str | int) -> int | None:
        """The line of the value at these keys and indices, or of the nearest one above it."""
        while place and place not in self._lines:
            place = place[:-1]
        return self._lines.get(place)

    def _parse(self, text: str) -> Any:
        file, self._lines = self.file, {}
        try:
            self._check_depth(text)
            documents = [n for n in yaml.compose_all(text, _BaseLoader) if n.value != ""]
        except yaml.YAMLError as error:
            mark = getattr(error, "problem_mark", None)
            cause = f"this is not valid YAML: {getattr(error, 'problem', None) or error}"
            raise InputError(cause, file=file, line=mark and mark.line + 1) from error
        if len(documents) > 1:
            line = documents[1].start_mark.line + 1
            raise InputError("a second YAML document starts here; keep one", file=file, line=line)
        return self._build(documents[0], ()) if documents else None

    def _check_depth(self, text: str) -> None:
        # The C composer recurses without a limit, so depth is counted on the flat events first.
        depth = 0
        for event in yaml.parse(text, _BaseLoader):
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_YAML_DEPTH:
                raise self._too_large()

    def _too_large(self) -> InputError:
        limits = f"{MAX_YAML_DEPTH} levels and {MAX_YAML_VALUES:,} values, aliases expanded"
        return InputError(f"the YAML is past the limit of {limits}", file=self.file)

    def _build(self, node: yaml.Node, place: Place) -> Any:
        if len(place) > MAX_YAML_DEPTH or len(self._lines) > MAX_YAML_VALUES:
            raise self._too_large()
        self._lines.setdefault(place, node.start_mark.line + 1)
        if isinstance(node, yaml.ScalarNode):
            is_null = not node.style and node.value in ("", "~", "null", "Null", "NULL")
            return None if is_null else node.value
        if isinstance(node, yaml.SequenceNode):
            return [self._build(item, (*place, at)) for at, item in enumerate(node.value)]
        mapping: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        for key, item in node.value:
            name, line = key.value, key.start_mark.line + 1
            if not isinstance(key, yaml.ScalarNode):
                raise InputError("a key must be a plain word", file=self.file, line=line)
            if (*place, name) in self._lines:
                cause = f"'{name}' is given twice; remove one"
                raise InputError(cause, file=self.file, line=line)
            self._lines[(*place, name)] = line
            value = self._build(item, (*place, name))
            if name == "<<" and isinstance(value, dict):
                merged = value
            else:
                mapping[name] = value
        return merged | mapping


def _with_spaces(text: str, tab_width: int) -> str:
    return _TAB_INDENT.sub(lambda indent: indent[0].expandtabs(tab_width), text)


def encode_yaml(value: Any) -> str:
    return yaml.safe_dump(
        value, sort_keys=False, allow_unicode=True, default_flow_style=None, width=100
    )

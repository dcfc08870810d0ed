"""Output names that never collide, on any file system."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import count

from visionmill._jobs.ledger import Record
from visionmill._runtime.digest import digest
from visionmill._runtime.errors import Problem, warning
from visionmill._runtime.storage import Storage, fold_name


def settle_names(
    wanted: list[Record], kept: Iterable[Record], reserved: Sequence[str], source: Storage
) -> list[Problem]:
    """Give tags, in place, to the records whose names are taken.

    Originals keep their names before variants do, and an earlier key before a later one. `kept`
    are outputs of sources that are gone; those hold their names until they are pruned. Sources
    that share any file share their first, the label file, so only that one is compared.
    """
    names = _Names()
    for name in reserved:
        names.take(name.rpartition(".")[0])
    for record in kept:
        for tag in record.tags:
            names.take(record.patterns[0][0] + tag)
    stems = [record.patterns[0][0] for record in wanted]
    clashing = {at for at, stem in enumerate(stems) if not names.take(stem)}
    renamed = []
    for at in sorted(clashing):
        tag = next(tag for tag in _tags(wanted[at].key) if names.take(stems[at] + tag))
        wanted[at] = wanted[at]._replace(original_tag=tag, variant_tag=tag)
    for at, record in enumerate(wanted):
        if names.has_variant(stems[at] + record.variant_tag, record.variants):
            tag = next(
                tag
                for tag in _tags(record.key)
                if not names.has_variant(stems[at] + tag, record.variants)
                and names.take(stems[at] + tag)
            )
            record = wanted[at] = record._replace(variant_tag=tag)
        if record.variant_tag:
            renamed.append(record)
    return [_said(record, source) for record in renamed]


class _Names:
    def __init__(self) -> None:
        self._taken: set[str] = set()
        self._lowest_number: dict[str, int] = {}  # of the names that look like a stem's variants

    def take(self, stem: str) -> bool:
        folded = fold_name(stem)
        if folded in self._taken:
            return False
        self._taken.add(folded)
        base, _, number = folded.rpartition("_")
        if number.isascii() and number.isdigit() and number[0] != "0" and len(number) < 9:
            self._lowest_number[base] = min(int(number), self._lowest_number.get(base, 10**9))
        return True

    def has_variant(self, stem: str, variants: int) -> bool:
        return self._lowest_number.get(fold_name(stem), 10**9) <= variants


def _tags(key: str) -> Iterator[str]:
    for attempt in count():
        yield "-" + digest(ascii((key, attempt)).encode())[:6]


def _said(record: Record, source: Storage) -> Problem:
    name = record.files(0 if record.original_tag else 1)[-1].rpartition("/")[2]
    what = "it is" if record.original_tag else "its variants are"
    cause = f"another picture would get the same name, so {what} written as '{name}'"
    if not record.original_tag:
        cause += " and so on"
    return warning("name-collision", source.address(record.key), cause)

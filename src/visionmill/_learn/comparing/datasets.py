"""Joining two datasets' pictures, by file name or by id."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence

from visionmill._formats.base import Entry, Reader
from visionmill._formats.coco.document import id_of_stem, plain_id
from visionmill._formats.writing.flat_names import flat_names
from visionmill._learn.comparing.sheets import IN_SHARES, Sheet, as_opened, as_written
from visionmill._learn.comparing.sides import Joined, Side
from visionmill._runtime.errors import InputError, Problem, warning
from visionmill._runtime.storage import name_of

_RESULTS = "coco-results"
_Naming = Callable[[Entry], Hashable]


def join_datasets(
    truth: Reader,
    entries: Sequence[Entry],
    found: Reader,
    address: str,
    turns: bool,
    problems: list[Problem],
) -> Joined:
    """entries: the truth's pictures to score. turns: its labels ignore the pictures' EXIF.

    address: the predictions' own; their reader knows only the folder that a file lies in.
    """
    names = found.class_names()
    sheets = _sheets(truth, entries, as_opened if turns else as_written, problems)
    entries = [entry for entry in entries if entry.key in sheets]
    if not entries:
        raise InputError._of(problems[-1])
    if found.format == _RESULTS:
        names = _names_of_ids(truth, found, address)
        partners = _partners(entries, found.entries, _by_id(sheets, found))
    else:
        partners = _partners(truth.entries, found.entries, _by_name(truth))
    _check_join(entries, found, address, partners, problems)
    theirs = _sheets(
        found, [partners[e.key] for e in entries if e.key in partners], as_written, problems
    )
    if all(type(sheet.id) is int for sheet in sheets.values()):  # as COCO's tools break ties
        entries.sort(key=lambda entry: sheets[entry.key].id)
    pairs = []
    for entry in entries:
        own, partner = sheets[entry.key], partners.get(entry.key)
        other = theirs.get(partner.key if partner else "", Sheet.of([], []))
        pairs.append(_in_one_frame(truth, entry, own, other, problems))
    ours, others = zip(*pairs, strict=True)
    sides = Side(truth.storage.address(), truth.class_names(), ours), Side(address, names, others)
    return Joined(*sides, all(sheet.size != IN_SHARES for sheet in ours))


def _sheets(
    reader: Reader,
    entries: Sequence[Entry],
    read: Callable[[Reader, Entry, list[Problem]], Sheet],
    problems: list[Problem],
) -> dict[str, Sheet]:
    sheets = {}
    for entry in entries:
        try:
            sheets[entry.key] = read(reader, entry, problems)
        except InputError as error:
            problems.append(error.problem)
    return sheets


def _names_of_ids(truth: Reader, found: Reader, address: str) -> list[str]:
    names = truth.class_names()
    if truth.catalogue.ids is None:
        cause = (
            f"a list of results has only class ids, and the {truth.format} truth gives its classes "
            "none; score against the COCO file that the ids are of, or predict with --to coco"
        )
        raise InputError(cause, file=address, kind="nothing-joins")
    known = dict(zip(map(str, truth.catalogue.ids), names, strict=True))
    return [known.get(id, f"id {id}") for id in found.class_names()]


def _stem(key: str) -> str:
    name = name_of(key)
    return name.rpartition(".")[0] or name


def _by_name(truth: Reader) -> list[tuple[_Naming, _Naming]]:
    """From the surest: the path; the name that our writers give it in its split; the stem."""
    flat, across = (flat_names(truth.entries, each) for each in (False, True))
    return [
        (lambda e: e.key, lambda e: e.key),
        (lambda e: (e.splits[0], flat[e.key]), lambda e: (e.splits[0], name_of(e.key))),
        (lambda e: (e.splits[0], _stem(flat[e.key])), lambda e: (e.splits[0], _stem(e.key))),
        (lambda e: _stem(across[e.key]), lambda e: _stem(e.key)),
    ]


def _by_id(sheets: Mapping[str, Sheet], found: Reader) -> list[tuple[_Naming, _Naming]]:
    ids = {e.key: as_written(found, e, []).id for e in found.entries}

    def own(entry: Entry) -> Hashable:
        id = sheets[entry.key].id
        return id if isinstance(id, (int, str)) else id_of_stem(_stem(entry.key))

    def other(entry: Entry) -> Hashable:
        id: Hashable = plain_id(ids[entry.key])
        return id

    return [
        (lambda e: (e.splits[0], own(e)), lambda e: (e.splits[0], other(e))),
        (own, other),
        # Some tools put the file's stem in the place of its id.
        (lambda e: _stem(e.key), lambda e: id if isinstance(id := other(e), str) else None),
    ]


def _partners(
    ours: Sequence[Entry], theirs: Sequence[Entry], namings: Sequence[tuple[_Naming, _Naming]]
) -> dict[str, Entry]:
    """By the truth's key. A name that two pictures of one side share joins nothing."""
    partners: dict[str, Entry] = {}
    for own, other in namings:
        taken = {entry.key for entry in partners.values()}
        our_names, their_names = Counter(map(own, ours)), Counter(map(other, theirs))
        free = {other(e): e for e in theirs if their_names[other(e)] == 1 and e.key not in taken}
        for entry in ours:
            if entry.key not in partners and our_names[own(entry)] == 1 and own(entry) in free:
                partners[entry.key] = free[own(entry)]
    return partners


def _check_join(
    entries: Sequence[Entry],
    found: Reader,
    file: str,
    partners: Mapping[str, Entry],
    problems: list[Problem],
) -> None:
    by_id = found.format == _RESULTS
    missed = [entry.key for entry in entries if entry.key not in partners]
    taken = {entry.key for entry in partners.values()}
    spare = [entry.key for entry in found.entries if entry.key not in taken]
    if found.entries and len(missed) == len(entries):
        cause = (
            f"none of its pictures, such as '{found.entries[0].key}', is among the truth's, such "
            f"as '{missed[0]}'; they are joined by {'id' if by_id else 'file name'}, within --split"
        )
        raise InputError(cause, file=file, kind="nothing-joins")
    # A list of results rightly leaves out the pictures in which nothing was found.
    if len(missed) > (len(entries) // 2 if by_id else 0):
        cause = (
            f"it does not have {len(missed):,} of the truth's {len(entries):,} pictures, such as "
            f"'{missed[0]}', so their objects count as missed"
        )
        if len({entry.splits[0] for entry in entries}) > 1:
            cause += "; to score one split, pass --split"
        problems.append(warning("not-predicted", file, cause))
    if spare:
        cause = (
            f"{len(spare):,} of its {len(found.entries):,} pictures, such as '{spare[0]}', match "
            "no one picture of the truth, and were left out"
        )
        problems.append(warning("no-truth", file, cause))


def _in_one_frame(
    truth: Reader, entry: Entry, own: Sheet, other: Sheet, problems: list[Problem]
) -> tuple[Sheet, Sheet]:
    if own.size == other.size or not len(other.boxes):
        return own, other
    file = truth.storage.address(entry.key)
    if IN_SHARES in (own.size, other.size):
        if own.size is None or other.size is None:
            cause = (
                "one side's boxes are shares, and neither gives the picture's size; use --images"
            )
            raise InputError(cause, file=file, kind="missing-picture")
        if own.size == IN_SHARES:
            return own.in_pixels(other.size), other
        return own, other.in_pixels(own.size)
    if own.size and other.size and own.size == other.size[::-1]:  # labelled as stored
        own = as_opened(truth, entry, problems)
    if (
        own.size
        and other.size
        and max(abs(a - b) for a, b in zip(own.size, other.size, strict=True)) > 1
    ):
        cause = f"it is {own.size} in the truth and {other.size} in the predictions"
        raise InputError(cause, file=file, kind="size-mismatch")
    return own, other

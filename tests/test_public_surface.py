"""Every public name, argument, result field, command and flag is a promise."""

from public_surface import SNAPSHOT, lines


def test_the_surface_is_the_one_that_was_promised():
    promised, present = set(SNAPSHOT.read_text().splitlines()), set(lines())
    assert not sorted(promised - present), "these are gone or changed, and users rely on them"
    assert not sorted(present - promised), (
        "these are new; make them private, or promise them with `python tests/public_surface.py`"
    )

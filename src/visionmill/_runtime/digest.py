"""Digests that tell whether content has changed. They are fast, not cryptographic."""

import xxhash


def digest(*contents: bytes) -> str:
    state = xxhash.xxh3_64()
    for content in contents:
        state.update(len(content).to_bytes(8, "little"))
        state.update(content)
    return state.hexdigest()

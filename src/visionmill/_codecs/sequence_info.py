"""MOT's `seqinfo.ini`."""

import re

SEQUENCE_INFO = "seqinfo.ini"
_SETTING = re.compile(r"(?m)^[ \t]*+(\w++)[ \t]*+[=:](.*)$")


def decode_sequence_info(text: str) -> dict[str, str]:
    """By their names in lower case."""
    return {name.lower(): value.strip().strip("\"'") for name, value in _SETTING.findall(text)}

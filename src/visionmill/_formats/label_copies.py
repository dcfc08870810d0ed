"""The former place of `reading.label_copies`."""

import sys

import visionmill._formats.reading.label_copies as moved

sys.modules[__name__] = moved

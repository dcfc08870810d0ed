"""The former place of `reading.picture_index`."""

import sys

import visionmill._formats.reading.picture_index as moved

sys.modules[__name__] = moved

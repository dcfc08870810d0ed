"""The former place of `reading.orientation`."""

import sys

import visionmill._formats.reading.orientation as moved

sys.modules[__name__] = moved

"""The former place of `reading.opened`."""

import sys

import visionmill._formats.reading.opened as moved

sys.modules[__name__] = moved

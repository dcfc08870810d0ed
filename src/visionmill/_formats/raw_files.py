"""The former place of `reading.raw_files`."""

import sys

import visionmill._formats.reading.raw_files as moved

sys.modules[__name__] = moved

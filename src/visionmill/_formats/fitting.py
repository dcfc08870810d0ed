"""The former place of `writing.fitting`."""

import sys

import visionmill._formats.writing.fitting as moved

sys.modules[__name__] = moved

"""What the ISP filters' recipe ops and their torch functions agree on."""

import math

LUMINANCE = (0.27, 0.67, 0.06)

EXPOSURE = (-3.5, 3.5)
GAMMA = (1 / 3, 3.0)
COLOR_MATRIX = (-2.0, 2.0)
SHARPEN = (0.0, 10.0)
TONE = (0.5, 2.0)
CONTRAST = (-1.0, 1.0)
WHITE_BALANCE = (math.exp(-0.5), math.exp(0.5))
SHARE = (0.0, 1.0)

GAMMA_FLOOR = 0.001
TONE_STEPS = 8
SEARCH_RADIUS, PATCH_RADIUS = 5, 2
# A row of the colour matrix is divided by its sum, which may be zero.
LEAST_ROW_SUM = 1e-3

"""The default crop of one picture."""

import numpy as np

from loaders import Crop
from loaders.images.crop import Box


def centre_box(picture, output):
    (box,) = Crop().boxes(np.array([picture]), np.array([output]), draws=np.zeros((1, 1))).tolist()
    return Box(*box)

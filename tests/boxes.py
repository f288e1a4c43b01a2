"""The default crop of one picture."""

import numpy as np

from loaders import Crop
from loaders.images.crop import Box


def centre_box(picture, output):
    return Box(*Crop().boxes(np.array([picture]), np.array([output]), np.zeros((1, 1)))[0].tolist())

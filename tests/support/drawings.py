"""Pictures to ask about, as arrays of RGB bytes. No drawing library has a say in their pixels."""

import numpy as np


def _canvas(width, height, colour):
    """With each pixel's place, in hundredths of the height."""
    y, x = np.mgrid[:height, :width] * 1000 // height / 10
    return np.full((height, width, 3), colour, np.uint8), x, y


def house(width=640, height=480):
    """With a tree, on grass, under the sun."""
    pixels, x, y = _canvas(width, height, (0, 190, 250))
    pixels[..., 0] = 90 + y
    for shape, colour in [
        (y > 70, (60, 160, 60)),
        ((x - 110) ** 2 + (y - 17) ** 2 < 100, (255, 220, 30)),
        ((abs(x - 45) < 20) & (abs(y - 62) < 17), (235, 225, 200)),
        ((y <= 45) & (y > 22 + abs(x - 45)), (190, 40, 30)),
        ((abs(x - 38) < 5) & (abs(y - 69) < 10), (100, 60, 30)),
        ((abs(x - 55) < 5) & (abs(y - 58) < 5), (70, 110, 200)),
        ((abs(x - 92) < 3) & (abs(y - 68) < 14), (110, 70, 35)),
        ((x - 92) ** 2 + (y - 48) ** 2 < 200, (20, 110, 40)),
    ]:
        pixels[shape] = colour
    return pixels


def shapes(width=500, height=200):
    """A red circle, a blue square and a green triangle, on white."""
    pixels, x, y = _canvas(width, height, (255, 255, 255))
    pixels[(x - 45) ** 2 + (y - 50) ** 2 < 900] = (220, 20, 20)
    pixels[(abs(x - 125) < 28) & (abs(y - 50) < 28)] = (20, 50, 220)
    pixels[(y < 80) & (y > 20 + 2 * abs(x - 205))] = (20, 170, 50)
    return pixels

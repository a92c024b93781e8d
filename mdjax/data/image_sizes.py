"""The image sizes that mdjax accepts."""

from typing import Any

MAX_PIXELS = 100_000_000
MIN_IMAGE_SIZE = 8
MAX_ASPECT_RATIO = 10


def is_degenerate_size(height: Any, width: Any) -> Any:
    """Returns whether a side is below `MIN_IMAGE_SIZE` or the aspect ratio exceeds `MAX_ASPECT_RATIO`. It is pure.

    >>> is_degenerate_size(450, 600), is_degenerate_size(1, 1), is_degenerate_size(50, 20_000)
    (False, True, True)
    """
    is_small = (height < MIN_IMAGE_SIZE) | (width < MIN_IMAGE_SIZE)
    return is_small | (height > MAX_ASPECT_RATIO * width) | (width > MAX_ASPECT_RATIO * height)

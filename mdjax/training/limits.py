"""Limits on training, checked from shapes alone, before anything is compiled or allocated.

Each estimate is a lower bound, so nothing that would fit is refused.
"""

import math
from itertools import pairwise

import jax

from mdjax.config import Config, SegmenterConfig
from mdjax.system.memory import require_bytes

MIN_CLAMPED_BATCH_SIZE = 32
TRAINING_COPIES = 4
"""Training holds the parameters, their gradients and Adam's two moments."""


def clamp_batch_size(batch_size: int, row_count: int) -> int:
    """Returns `batch_size`, reduced to `row_count` but not below 32, so that tiny folds share one compilation."""
    return min(batch_size, max(row_count, MIN_CLAMPED_BATCH_SIZE))


def require_config_memory(config: Config) -> None:
    """Raises `InputError` if a `hidden`, or the segmenter's `widths` or `size`, cannot fit on one device."""
    heads = {f"classifier {classifier.name}": classifier.hidden for classifier in config.classifiers}
    for name, hidden in (heads | ({"the committee": config.committee.hidden} if config.committee else {})).items():
        parameter_count = sum(map(math.prod, pairwise((1, *hidden, len(config.classes)))))
        require_bytes(4 * TRAINING_COPIES * parameter_count, f"Training {name} with hidden = {list(hidden)}")
    if segmenter := config.segmenter:
        description = f"Training the segmenter with size = {list(segmenter.size)} and widths = {list(segmenter.widths)}"
        require_bytes(_estimate_segmenter_bytes(segmenter), description)


def _estimate_segmenter_bytes(settings: SegmenterConfig) -> int:
    """Counts one 3x3 kernel for each level, the float32 input, and two 16-bit feature maps of the first level."""
    parameter_count = sum(9 * width**2 for width in settings.widths)
    image_count = math.ceil(clamp_batch_size(settings.batch_size, 0) / settings.micro_batches / jax.device_count())
    image_bytes = 4 * 3 * math.prod(settings.input_size) + 2 * 2 * settings.widths[0] * math.prod(settings.size)
    return 4 * TRAINING_COPIES * parameter_count + image_count * image_bytes

"""Reads images in threads, and passes them to the devices in batches."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import batched, chain
from typing import NamedTuple, NoReturn

import numpy as np
from PIL import Image

from mdjax.errors import InputError
from mdjax.system.devices import (
    clamp_inference_batch_size,
    get_inference_batch_size,
    get_preprocessing_batch_size,
    map_in_threads,
)

MAX_BATCH_PIXELS = 2**24
"""A thread processes an incomplete batch once it holds this many pixels, which bounds memory with large images."""


class Sample(NamedTuple):
    image: Image.Image
    mask: np.ndarray | None = None


def raise_error(_item: object, error: InputError) -> NoReturn:
    raise error


def create_inference_batches[Item](
    items: Iterable[Item], batch_size: int | None, image_size: int
) -> tuple[Iterator[Sequence[Item]], int]:
    """Returns lazy batches of at most `batch_size` items that fit in memory, and the size to pad each one to."""
    batches = batched(items, clamp_inference_batch_size(batch_size, image_size))
    first_batch = next(batches, ())
    size = get_padded_batch_size(len(first_batch), batch_size, image_size)
    return chain([first_batch] if first_batch else [], batches), size


def get_padded_batch_size(item_count: int, batch_size: int | None, image_size: int) -> int:
    """Each batch size is a compilation, so several items that do not fill a batch are padded to the default size."""
    max_batch_size = clamp_inference_batch_size(batch_size, image_size)
    return 1 if item_count == 1 else min(max_batch_size, max(item_count, get_inference_batch_size()))


def map_in_batches[Item, Output, Result](
    items: Iterable[Item],
    read: Callable[[Item], Sample],
    process: Callable[[Sequence[Sample]], Iterable[Output]],
    finish: Callable[[Item, Output], Result],
    on_error: Callable[[Item, InputError], Result],
) -> Iterator[Result]:
    """Yields `finish(item, output)` in the order of `items`, or `on_error(item, error)` where `read` raises.

    Each thread takes a whole batch from `read` to `finish`, so the host's work overlaps the devices'.
    """

    def run_batch(batch: Sequence[Item]) -> list[Result]:
        results: dict[int, Result] = {}
        samples: dict[int, Sample] = {}
        for index, item in enumerate(batch):
            try:
                samples[index] = read(item)
            except InputError as error:
                results[index] = on_error(item, error)
            pixel_count = sum(sample.image.width * sample.image.height for sample in samples.values())
            if samples and (index == len(batch) - 1 or pixel_count >= MAX_BATCH_PIXELS):
                for sample_index, output in zip(samples, process(list(samples.values())), strict=True):
                    results[sample_index] = finish(batch[sample_index], output)
                samples.clear()
        return [results[index] for index in range(len(batch))]

    return chain.from_iterable(map_in_threads(run_batch, batched(items, get_preprocessing_batch_size())))

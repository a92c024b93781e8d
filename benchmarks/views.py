"""Images per second from a JPEG file and a mask to the five views, and views per second of superpixel averaging.

Every implementation has a thread for each core. The peer is Pillow with SciPy and scikit-image.

    python -m benchmarks.views --json views.json
"""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from PIL import Image

import mdjax
from benchmarks.arguments import create_argument_parser
from mdjax.benchmarking import harness, inputs, reporting
from mdjax.benchmarking.harness import Contender, Work

IMAGE_COUNT = 120
SUPERPIXEL_COUNT = 10_000


def _read_examples(directory: Path) -> list[tuple[Path, np.ndarray]]:
    pairs = zip(sorted(directory.glob("images/*")), sorted(directory.glob("masks/*")), strict=True)
    examples = [(image_path, np.asarray(Image.open(mask_path)) > 0) for image_path, mask_path in pairs]
    return examples * (IMAGE_COUNT // inputs.DISTINCT_IMAGE_COUNT)


def _create_threaded_work(function: Callable[[int], Any]) -> Work:
    pool = ThreadPoolExecutor(os.cpu_count())
    return Work(lambda: list(pool.map(function, range(IMAGE_COUNT))), IMAGE_COUNT)


def create_mdjax_work(directory: Path, use_tf_data: bool) -> Work:
    """Times the batched preprocessing of `predict`, or with `use_tf_data` that of training's store."""
    from mdjax.data.images import open_rgb_image
    from mdjax.data.tfdata import iterate_batched_rows
    from mdjax.model.pipeline import Pipeline
    from mdjax.model.preprocessing import Preprocessor
    from mdjax.system.devices import get_preprocessing_batch_size

    mdjax.configure_runtime()
    preprocessor, examples = Preprocessor(Pipeline(mdjax.read_config("paper")), {}), _read_examples(directory)

    def iterate_views(indices: Sequence[int]) -> Iterator[dict[str, np.ndarray]]:
        return preprocessor.iterate_lesions(
            (examples[index] for index in indices),
            lambda example: (open_rgb_image(example[0]), example[1]),
            lambda _, lesion: lesion.views,
        )

    indices, batch_size = range(IMAGE_COUNT), get_preprocessing_batch_size()
    if use_tf_data:
        return Work(lambda: list(iterate_batched_rows(iterate_views, indices, batch_size)), IMAGE_COUNT)
    return Work(lambda: list(iterate_views(indices)), IMAGE_COUNT)


def create_skimage_work(directory: Path) -> Work:
    from benchmarks.view_peers import compute_five_views

    examples = _read_examples(directory)
    return _create_threaded_work(lambda index: compute_five_views(Image.open(examples[index][0]), examples[index][1]))


def create_decoding_work(paths: Sequence[Path]) -> Work:
    return _create_threaded_work(lambda index: Image.open(paths[index % len(paths)]).load() and None)


def _read_view(directory: Path) -> np.ndarray:
    return np.asarray(Image.open(_read_examples(directory)[0][0]).resize((256, 256)))


def create_mdjax_superpixel_work(directory: Path) -> Work:
    import jax

    from mdjax import views

    mdjax.configure_runtime()
    view = _read_view(directory)
    average_superpixels = jax.jit(lambda view: views.superpixel_average(view, SUPERPIXEL_COUNT))
    return _create_threaded_work(lambda _: np.asarray(average_superpixels(view)))


def create_skimage_superpixel_work(directory: Path) -> Work:
    from skimage.segmentation import slic

    view = _read_view(directory)

    def average_superpixels(_: int) -> np.ndarray:
        labels = slic(
            view, SUPERPIXEL_COUNT, 20 / 255, max_num_iter=4, convert2lab=False, enforce_connectivity=False
        ).ravel()
        sums = np.stack([np.bincount(labels, channel) for channel in view.reshape(-1, 3).T], axis=1)
        return (sums / np.bincount(labels).clip(1)[:, None])[labels].reshape(view.shape)

    return _create_threaded_work(average_superpixels)


def main() -> None:
    options = create_argument_parser(__doc__).parse_args()
    machine, measurements = harness.run_in_fresh_process(harness.describe_machine), []
    compare = partial(harness.compare_throughput, alternate=machine["backend"] == "cpu")
    with TemporaryDirectory() as temporary_directory:
        for shape in (inputs.LARGE_SHAPE, inputs.SMALL_SHAPE):
            directory = Path(temporary_directory, str(shape[0]))
            harness.run_in_fresh_process(inputs.write_dataset, directory, inputs.DISTINCT_IMAGE_COUNT, shape)
            contenders = [Contender("mdjax", create_mdjax_work, (directory, False), cached=True)]
            if find_spec("tensorflow"):
                contenders.append(Contender("mdjax, through tf.data", create_mdjax_work, (directory, True)))
            contenders += [
                Contender("scikit-image", create_skimage_work, (directory,)),
                Contender("decoding alone", create_decoding_work, ([*directory.glob("images/*")],)),
            ]
            measurements += compare(f"five views, {np.prod(shape) / 1e6:.1f} megapixels", contenders)
        contenders = [
            Contender("mdjax", create_mdjax_superpixel_work, (directory,), cached=True),
            Contender("scikit-image", create_skimage_superpixel_work, (directory,)),
        ]
        measurements += compare("superpixels", contenders)
    reporting.report_measurements(measurements, machine, unit="Images", path=options.json)


if __name__ == "__main__":
    main()

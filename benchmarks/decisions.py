"""Images per second from JPEG files to decisions, for the starter model or the paper's config.

The peer runs the same networks from timm, with random weights, and computes the views with scikit-image. The slower of
decoding alone and mdjax's networks alone bounds the rate.

    python -m benchmarks.decisions --model starter --json decisions.json
"""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from itertools import batched
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from PIL import Image

import mdjax
from benchmarks.arguments import create_argument_parser
from benchmarks.train_step import COMMITTEE, HEAD, SHAPES, WIDTHS
from benchmarks.views import create_decoding_work
from mdjax.benchmarking import harness, inputs, reporting
from mdjax.benchmarking.harness import Contender, Work

CPU_PEERS, GPU_PEERS = ("ONNX Runtime", "ONNX Runtime, one thread a batch"), ("torch.compile",)
PEERS = (*CPU_PEERS, *GPU_PEERS, "eager", "bfloat16")


def create_batched_work(predict_batch: Callable[..., Any], paths: list[Path], mode: str, batch_size: int) -> Work:
    """Runs batches concurrently, so that the host's work overlaps the networks', unless one takes all CPU cores."""
    from benchmarks.torch_peers import DEVICE

    batches, warm_up = list(batched(paths, batch_size)), cache(predict_batch)  # Compilation is not thread-safe.
    pool = ThreadPoolExecutor(os.cpu_count() if mode.endswith("one thread a batch") else 1 + (DEVICE == "cuda"))
    return Work(lambda: [warm_up(batches[0]), *pool.map(predict_batch, batches)], len(paths))


def create_starter_peer_work(paths: list[Path], mode: str, batch_size: int) -> Work:
    """Runs the guide beside the U-Net, not into it, and has no heads or image checks. So it does less than mdjax."""
    from benchmarks import torch_peers as peers
    from benchmarks.view_peers import compute_starter_views, downsample

    def prepare_network(network: Any, shape: tuple[int, int]) -> Callable[[Sequence[np.ndarray]], Any]:
        example = peers.convert_images(np.zeros((batch_size, *shape, 3), np.uint8))
        forward = peers.prepare_for_inference(network, example, mode)
        return lambda images: forward(peers.convert_images(np.stack(images)))

    guide = prepare_network(peers.create_convnext_prefix(6), (128, 160))
    segmenter = prepare_network(peers.UNet((16, 32, 48, 64, 96)), (64, 80))
    backbones = [
        peers.create_convnext_prefix(6),
        *(peers.create_feature_extractor("convnext_tiny", (), 0) for _ in range(2)),
    ]
    classifiers = [prepare_network(backbone, (160, 160)) for backbone in backbones]
    pool = ThreadPoolExecutor(os.cpu_count())

    def read_and_downsample(path: Path) -> tuple[Image.Image, np.ndarray]:
        return (image := Image.open(path)), downsample(image, (128, 160))

    def predict_batch(batch_paths: tuple[Path, ...]) -> list:
        images, guide_inputs = zip(*pool.map(read_and_downsample, batch_paths), strict=True)
        guide(guide_inputs)
        masks = segmenter([pixels[::2, ::2] for pixels in guide_inputs]).cpu().numpy() > 0
        views = zip(*pool.map(compute_starter_views, images, masks), strict=True)
        return [classify(view).cpu() for classify, view in zip(classifiers, views, strict=True)]

    return create_batched_work(predict_batch, paths, mode, batch_size)


def create_paper_peer_work(paths: list[Path], mode: str, batch_size: int) -> Work:
    import torch
    from torch import nn

    from benchmarks import torch_peers as peers
    from benchmarks.view_peers import compute_five_views, downsample

    def prepare_network(network: nn.Module, shape: tuple[int, ...]) -> nn.Module:
        return peers.prepare_for_inference(
            network, peers.convert_images(np.zeros((batch_size, *shape), np.uint8)), mode
        )

    segmenter = prepare_network(peers.UNet(WIDTHS), SHAPES["unet"])
    classifiers = [
        prepare_network(peers.create_feature_extractor("densenet201", HEAD, 0), (256, 256, 3)) for _ in range(5)
    ]
    committee = nn.Sequential(peers.create_mlp(5 * HEAD[-1], COMMITTEE, 0), nn.Linear(COMMITTEE[-1], 2))
    committee.to(peers.DEVICE).requires_grad_(False)
    pool = ThreadPoolExecutor(os.cpu_count())
    if mode == "bfloat16" and peers.DEVICE == "cpu":  # Older CPUs emulate bfloat16 slowly.
        paths = paths[: 2 * batch_size]

    def read_and_downsample(path: Path) -> tuple[Image.Image, np.ndarray]:
        return (image := Image.open(path)), downsample(image, SHAPES["unet"][:2])

    def compute_views(image: Image.Image, probabilities: np.ndarray) -> list[np.ndarray]:
        return compute_five_views(image, downsample(Image.fromarray(probabilities), image.size[::-1]) > 0.5)

    def predict_batch(batch_paths: tuple[Path, ...]) -> torch.Tensor:
        images, downsampled_images = zip(*pool.map(read_and_downsample, batch_paths), strict=True)
        image_views = pool.map(
            compute_views, images, segmenter(peers.convert_images(np.stack(downsampled_images))).sigmoid().cpu().numpy()
        )
        features = [
            network(peers.convert_images(np.stack(view)))
            for network, view in zip(classifiers, zip(*image_views, strict=True), strict=True)
        ]
        return committee(torch.cat(features, 1)).softmax(1)[:, 1].cpu() >= 0.5

    return create_batched_work(predict_batch, paths, mode, batch_size)


PEER_WORK = {"paper": create_paper_peer_work, "starter": create_starter_peer_work}


def create_networks_work(model_directory: Path, path: Path) -> Work:
    """Runs the segmenter and the classifiers at their default batch sizes, on inputs that are on the device."""
    mdjax.configure_runtime()
    import jax

    from mdjax.model.inference import MIN_FOLDED_IMAGE_COUNT
    from mdjax.model.resampling import resize_image
    from mdjax.system import devices

    model, image = mdjax.load(model_directory).for_photos(MIN_FOLDED_IMAGE_COUNT), mdjax.read_image(path)
    views, image_count = model.prepare(image).views, 4 * devices.get_inference_batch_size()
    segmenter_input = resize_image(image, model.pipeline.segmenter_config.input_size)
    stages = [(model.preprocessor.compiled_segmenter, segmenter_input, devices.get_preprocessing_batch_size())]
    stages += [
        (model.compiled_classifiers[settings.name], views[settings.view], devices.get_inference_batch_size())
        for settings in model.card.config.classifiers
    ]
    calls = [
        call
        for network, example, size in stages
        for call in [partial(network, devices.shard_batch(np.stack([example] * size)))] * (image_count // size)
    ]
    run_calls = partial(devices.map_in_threads, lambda call: jax.block_until_ready(call()), calls)
    return Work(lambda: list(run_calls(devices.get_concurrent_call_count())), image_count)


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--model", choices=PEER_WORK, default="paper")
    parser.add_argument("--peers", nargs="*", choices=PEERS, help="by default ONNX Runtime, or on a GPU torch.compile")
    parser.add_argument("--peer-batch", type=int, nargs="+", help="by default 64 on a GPU, and 4 on a CPU")
    parser.add_argument("--photos", type=int, help="a multiple of the batch; by default 1,024, or 24 on a CPU")
    parser.add_argument("--large", action="store_true", help="images of 7 megapixels, not 0.3")
    options = parser.parse_args()
    machine = harness.run_in_fresh_process(harness.describe_machine)
    batch_size, image_count, peers = (4, 24, CPU_PEERS) if machine["backend"] == "cpu" else (64, 1024, GPU_PEERS)
    shape = inputs.LARGE_SHAPE if options.large else inputs.SMALL_SHAPE
    case, model = f"{options.model}, {np.prod(shape) / 1e6:.1f} megapixels", Path(options.model)
    with TemporaryDirectory() as directory:
        if options.model == "paper":
            harness.run_in_fresh_process(inputs.write_random_model, "paper", model := Path(directory, "model"))
        harness.run_in_fresh_process(
            inputs.write_dataset, Path(directory, "data"), options.photos or image_count, shape
        )
        paths = sorted(Path(directory).glob("data/images/*"))
        contenders = [
            Contender("mdjax", harness.create_workload, ("create_prediction_work", model, paths, None), cached=True),
            Contender("the networks alone", create_networks_work, (model, paths[0])),
            Contender("decoding alone", create_decoding_work, (paths,)),
        ]
        contenders += [
            Contender(f"{mode}, batch {size}", PEER_WORK[options.model], (paths, mode, size))
            for mode in (peers if options.peers is None else options.peers)
            for size in options.peer_batch or [batch_size]
        ]
        measurements = harness.compare_throughput(case, contenders, alternate=machine["backend"] == "cpu")
    reporting.report_measurements(measurements, machine, unit="Photos", path=options.json)


if __name__ == "__main__":
    main()

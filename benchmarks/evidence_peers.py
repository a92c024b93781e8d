"""The PyTorch side of the evidence benchmarks: the same networks on whole corrupted images."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import zip_longest
from typing import NamedTuple

import torch
import torchvision
from torch import Tensor, nn

from mdjax.benchmarking.harness import Work

BATCH_SIZES = {"cpu": (2, 8, 16), "cuda": (64, 256, 512)}
COMPILED_BATCH_SIZE = {"cpu": 8, "cuda": 256}
SECONDS_PER_BATCH_SIZE = 3.0
WARM_UP_CALLS = 2


class Timing(NamedTuple):
    rate: float
    batch_size: int
    warm_up_seconds: float


class Ensemble(nn.Module):
    """torchvision's networks, each with a head of one hidden layer. Their logits are added."""

    def __init__(
        self, backbones: Sequence[str], feature_count: int, class_count: int, stage_counts: Sequence[int] = ()
    ) -> None:
        super().__init__()
        self.networks = nn.ModuleList(
            nn.Sequential(
                _create_backbone(name, feature_count, stage_count),
                nn.ReLU(),
                nn.Linear(feature_count, class_count),
            )
            for name, stage_count in zip_longest(backbones, stage_counts, fillvalue=0)
        )

    def forward(self, images: Tensor) -> Tensor:
        images = images.contiguous(memory_format=torch.channels_last)
        return torch.stack([network(images) for network in self.networks]).sum(0).softmax(-1)


def _create_backbone(name: str, feature_count: int, stage_count: int) -> nn.Module:
    """A `stage_count` keeps the stem and the leading blocks of a ConvNeXt, as `pooled_stages` does."""
    network = torchvision.models.get_model(name, num_classes=feature_count)
    if not stage_count:
        return network
    if not isinstance(network, torchvision.models.ConvNeXt) or stage_count < 2:
        raise SystemExit(f"The peer keeps two or more stages of a ConvNeXt only; got {stage_count} of {name}.")
    # The stem and the downsampling layers alternate with the levels of blocks.
    layers = [layer for index, level in enumerate(network.features) for layer in (level if index % 2 else [level])]
    block_indices = [index for index, layer in enumerate(layers) if hasattr(layer, "layer_scale")]
    layers = layers[: block_indices[stage_count - 2] + 1]
    head = nn.Linear(len(layers[-1].layer_scale), feature_count)
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), head)


def create_occlusion_work(model: Ensemble, *, size: int, window: int, on_gpu: bool) -> Work:
    """Returns Captum's `Occlusion` in float32 at its fastest batch size, on a sparse grid of windows."""
    from captum.attr import Occlusion

    timing = measure_best_batch_size("captum", model, size=size, window=window, dtype="float32", on_gpu=on_gpu)
    grid_size = 64 if on_gpu else 8
    image = torch.randn(1, 3, size, size, device="cuda" if on_gpu else "cpu")
    # Captum needs a stride of at most the window. The window's size does not change the networks' work.
    stride = -(-size // grid_size)
    options = {"sliding_window_shapes": (3, stride, stride), "strides": (3, stride, stride), "target": 0}

    @torch.no_grad()
    def run_occlusion() -> None:
        Occlusion(model).attribute(image, perturbations_per_eval=timing.batch_size, **options).cpu()

    return Work(run_occlusion, (-(-size // stride)) ** 2 + 1)


class _TimeoutReached(Exception):
    pass


def measure_best_batch_size(peer: str, model: Ensemble, *, size: int, window: int, dtype: str, on_gpu: bool) -> Timing:
    """Returns the timing of `peer` at its fastest batch size."""
    device, torch_dtype = "cuda" if on_gpu else "cpu", getattr(torch, dtype)
    torch.backends.cudnn.allow_tf32 = False  # Both sides compute float32 in full.
    torch.backends.cudnn.benchmark = True
    model = model.eval().to(device, torch_dtype).to(memory_format=torch.channels_last)
    image = torch.randn(1, 3, size, size, device=device, dtype=torch_dtype)

    def run_occlusion(forward: Callable[[Tensor], Tensor], batch_size: int) -> None:
        from captum.attr import Occlusion

        Occlusion(forward).attribute(image, (3, window, window), target=0, perturbations_per_eval=batch_size)

    def run_forward_loop(forward: Callable[[Tensor], Tensor], batch_size: int) -> None:
        images = image.repeat(batch_size, 1, 1, 1).contiguous(memory_format=torch.channels_last)
        while True:
            forward(images)

    with torch.no_grad():
        if peer == "captum":
            return max(_measure_steady_state(run_occlusion, model, batch_size) for batch_size in BATCH_SIZES[device])
        return _measure_steady_state(
            run_forward_loop, torch.compile(model, options={"freezing": True}), COMPILED_BATCH_SIZE[device]
        )


def _measure_steady_state(
    run_loop: Callable[[Callable[[Tensor], Tensor], int], None], model: Callable[[Tensor], Tensor], batch_size: int
) -> Timing:
    """Times `run_loop`, including its work between batches, up to a timeout: a full map takes hours on a CPU."""
    start_time = _get_synchronized_time()
    batch_start_times: list[float] = []

    def forward(images: Tensor) -> Tensor:
        # Synchronizing before the other batches would prevent asynchronous dispatch.
        batch_start_times.append(
            _get_synchronized_time() if len(batch_start_times) == WARM_UP_CALLS else time.perf_counter()
        )
        if (
            len(batch_start_times) > WARM_UP_CALLS
            and batch_start_times[-1] - batch_start_times[WARM_UP_CALLS] > SECONDS_PER_BATCH_SIZE
        ):
            raise _TimeoutReached
        return model(images)

    with suppress(_TimeoutReached):
        run_loop(forward, batch_size)
    timed_batch_count = len(batch_start_times) - WARM_UP_CALLS - 1
    return Timing(
        timed_batch_count * batch_size / (_get_synchronized_time() - batch_start_times[WARM_UP_CALLS]),
        batch_size,
        batch_start_times[WARM_UP_CALLS] - start_time,
    )


def _get_synchronized_time() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()

"""Images per second of one training step with Adam, for each network at the paper's size, against PyTorch and timm.

It runs in bfloat16 on a GPU and float32 on a CPU. All weights are random.

    python -m benchmarks.train_step --json train_step.json
    python -m benchmarks.train_step --networks densenet201 --batch 2 32
"""

from itertools import product
from typing import Any

import numpy as np

import mdjax
from benchmarks.arguments import create_argument_parser
from mdjax.benchmarking import harness, reporting
from mdjax.benchmarking.harness import Contender, Work

HEAD, COMMITTEE, WIDTHS = (4096, 4096), (128, 64, 32), (32, 64, 128, 256, 512, 1024)
SHAPES = {"unet": (192, 256, 3), "committee": (5 * HEAD[-1],), "vgg16": (224, 224, 3)}
GPU_PEERS = ("eager", "CUDA graph", "torch.compile")


def create_examples(name: str, batch_size: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    inputs = rng.integers(0, 256, (batch_size, *SHAPES.get(name, (256, 256, 3))), np.uint8)
    return inputs, inputs[..., 0] > 127 if name == "unet" else rng.integers(2, size=batch_size)


def create_trainer(name: str, augment_fn: Any = None) -> tuple[Any, Any]:
    """Returns a trainer with AdamW for the network `name`, and its initial variables."""
    import optax

    from mdjax import networks, training
    from mdjax.benchmarking.inputs import create_random_variables
    from mdjax.networks.head import Head
    from mdjax.networks.unet import UNet
    from mdjax.system import runtime
    from mdjax.system.devices import get_training_dtype

    runtime.configure_runtime()
    dtype, loss_fn = get_training_dtype(), optax.softmax_cross_entropy_with_integer_labels
    if name == "unet":
        network, loss_fn = UNet(WIDTHS, dtype=dtype), training.compute_segmentation_loss
    elif name == "committee":
        network = Head(COMMITTEE, 2, 0.1)
    else:
        network = networks.create_classifier(name, num_classes=2, hidden=HEAD, dropout=0.5, dtype=dtype)
    trainer = training.create_trainer(network.apply, loss_fn, optax.adamw(1e-5), augment_fn=augment_fn)
    return trainer, create_random_variables(network, create_examples(name, 1)[0].shape[1:])


def create_mdjax_work(name: str, batch_size: int) -> Work:
    mdjax.configure_runtime()
    from mdjax.benchmarking.workloads import create_step_work

    return create_step_work(*create_trainer(name), *create_examples(name, batch_size))


def create_pytorch_work(network: str, batch: int, mode: str) -> Work:
    import torch
    from torch import nn

    from benchmarks import torch_peers as peers

    (inputs, targets), loss = create_examples(network, batch), nn.functional.cross_entropy
    if network == "unet":
        module, loss = peers.UNet(WIDTHS), peers.compute_segmentation_loss
    elif network == "committee":
        module = nn.Sequential(peers.create_mlp(inputs.shape[1], COMMITTEE, 0.1), nn.Linear(COMMITTEE[-1], 2))
    else:
        module = nn.Sequential(peers.create_feature_extractor(network, HEAD, 0.5), nn.Linear(HEAD[-1], 2))
    tensor = peers.convert_images(inputs) if inputs.ndim == 4 else torch.from_numpy(inputs).to(peers.DEVICE).float()
    return Work(peers.create_train_step(module, loss, tensor, targets, mode), batch)


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--networks", nargs="+", default=["densenet201", "unet", "resnet50", "vgg16", "committee"])
    parser.add_argument("--batch", type=int, nargs="+", help="by default 32 and 64 on a GPU, and 8 on a CPU")
    parser.add_argument("--peers", nargs="*", choices=GPU_PEERS, help="by default all on a GPU, and eager on a CPU")
    options = parser.parse_args()
    machine = harness.run_in_fresh_process(harness.describe_machine)
    on_cpu, measurements = machine["backend"] == "cpu", []
    for network, batch in product(options.networks, options.batch or ([8] if on_cpu else [32, 64])):
        contenders = [Contender("mdjax", create_mdjax_work, (network, batch), cached=True)]
        for mode in (["eager"] if on_cpu else GPU_PEERS) if options.peers is None else options.peers:
            contenders.append(Contender(f"PyTorch, {mode}", create_pytorch_work, (network, batch, mode)))
        measurements += harness.compare_throughput(f"{network}, batch {batch}", contenders, alternate=on_cpu)
    reporting.report_measurements(measurements, machine, unit="Images", path=options.json)


if __name__ == "__main__":
    main()

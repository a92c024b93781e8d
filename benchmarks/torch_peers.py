"""mdjax's networks as a PyTorch user would build and run them: timm, channels-last, fused where PyTorch can."""

import math
from collections.abc import Callable
from itertools import pairwise

import numpy as np
import timm
import torch
from torch import Tensor, nn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TIMM_NAMES = {"xception": "legacy_xception"}

torch.backends.cudnn.benchmark = True
torch.set_float32_matmul_precision("high" if DEVICE == "cuda" else "highest")  # As JAX does in training.


def create_mlp(inputs: int, hidden: tuple[int, ...], dropout: float) -> nn.Sequential:
    """Returns an MLP without its output layer, so that it outputs features."""
    layers = [
        (nn.Linear(*layer_widths), nn.ReLU(), nn.Dropout(dropout)) for layer_widths in pairwise((inputs, *hidden))
    ]
    return nn.Sequential(*(module for layer in layers for module in layer))


def create_feature_extractor(backbone: str, hidden: tuple[int, ...], dropout: float) -> nn.Sequential:
    network = timm.create_model(TIMM_NAMES.get(backbone, backbone), num_classes=0)
    return nn.Sequential(network, create_mlp(network.head_hidden_size, hidden, dropout))


class UNet(nn.Module):
    def __init__(self, widths: tuple[int, ...]) -> None:
        super().__init__()
        self.downs = nn.ModuleList(_create_double_conv(*layer_widths) for layer_widths in pairwise((3, *widths)))
        self.gates = nn.ModuleList(
            timm.layers.EcaModule(kernel_size=int((math.log2(width) + 1) / 2) | 1) for width in widths[:-1]
        )
        self.upsamples = nn.ModuleList(
            nn.ConvTranspose2d(input_width, output_width, 2, 2) for output_width, input_width in pairwise(widths)
        )
        self.ups = nn.ModuleList(_create_double_conv(2 * width, width) for width in widths[:-1])
        self.logits = nn.Conv2d(widths[0], 1, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for down, gate in zip(self.downs, self.gates, strict=False):
            x = down(x)
            skips.append(gate(x))
            x = nn.functional.max_pool2d(x, 2)
        x = self.downs[-1](x)
        for upsample, up in zip(reversed(self.upsamples), reversed(self.ups), strict=True):
            x = up(torch.cat([upsample(x), skips.pop()], 1))
        return self.logits(x)[:, 0]


def _create_double_conv(inputs: int, width: int) -> nn.Sequential:
    blocks = [
        (nn.Conv2d(input_width, width, 3, padding=1, bias=False), nn.BatchNorm2d(width), nn.ReLU(True))
        for input_width in (inputs, width)
    ]
    return nn.Sequential(*blocks[0], *blocks[1])


def convert_images(images: np.ndarray) -> Tensor:
    """Converts uint8 images [batch, height, width, 3] to a float tensor [batch, 3, height, width] in 0..1."""
    return torch.from_numpy(images).to(DEVICE).permute(0, 3, 1, 2) / 255


def compute_segmentation_loss(logits: Tensor, masks: Tensor) -> Tensor:
    probabilities = logits.float().sigmoid()
    intersection = (probabilities * masks).sum((1, 2))
    union = (probabilities + masks).sum((1, 2)) - intersection
    return ((union - intersection) / (union + 1)).mean()


def create_train_step(
    network: nn.Module, loss: Callable[..., Tensor], inputs: Tensor, targets: np.ndarray, mode: str
) -> Callable[[], float]:
    """Returns a train step for `mode`: "eager", "CUDA graph" or "torch.compile". A GPU computes in bfloat16."""
    network, labels = network.to(DEVICE, memory_format=torch.channels_last), torch.from_numpy(targets).to(DEVICE)
    optimizer = torch.optim.Adam(network.parameters(), 1e-5, fused=True, capturable=mode == "CUDA graph")
    forward = torch.compile(network, mode="reduce-overhead") if mode == "torch.compile" else network

    def step() -> Tensor:
        optimizer.zero_grad()
        with torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE == "cuda", cache_enabled=False):
            loss_value = loss(forward(inputs), labels)
        loss_value.backward()
        optimizer.step()
        return loss_value

    if mode != "CUDA graph":
        return lambda: step().item()
    with torch.cuda.stream(torch.cuda.Stream()):  # Graph capture needs a warm-up on a side stream.
        for _ in range(3):
            step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        loss_value = step()
    return lambda: graph.replay() or loss_value.item()


def prepare_for_inference(network: nn.Module, example: Tensor, mode: str) -> Callable[[Tensor], Tensor]:
    """Returns a forward pass for `mode`, one of `decisions.PEERS`."""
    torch.set_float32_matmul_precision("highest")  # mdjax scores without TF32.
    torch.backends.cudnn.allow_tf32 = False
    dtype = torch.bfloat16 if mode == "bfloat16" else torch.float32
    network = network.eval().requires_grad_(False).to(DEVICE, dtype, memory_format=torch.channels_last)
    if mode.startswith("ONNX Runtime"):
        network, thread_count = network.to(memory_format=torch.contiguous_format), int(mode != "ONNX Runtime")
        return _create_onnx_function(network, example.contiguous(), thread_count)
    if mode == "torch.compile":
        network = torch.compile(network, options={"freezing": True})
    return torch.no_grad()(lambda x: network(x.to(dtype)).float())


def _create_onnx_function(network: nn.Module, example: Tensor, thread_count: int) -> Callable[[Tensor], Tensor]:
    """A `thread_count` of 0 takes all cores."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # Idle sessions would occupy the cores.
    program = torch.onnx.export(network, (example,), input_names=["images"], verbose=False)
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString(), options)
    return lambda x: torch.from_numpy(session.run(None, {"images": x.contiguous().numpy()})[0])


def create_convnext_prefix(block_count: int) -> nn.Sequential:
    """Returns ConvNeXt-T up to the block `block_count` of its third level."""
    network = timm.create_model("convnext_tiny")
    level = network.stages[2]
    return nn.Sequential(network.stem, *network.stages[:2], level.downsample, *level.blocks[:block_count])

"""A small network with the same weights in JAX and PyTorch, for comparing attribution methods with Captum."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn

RNG = np.random.default_rng(0)
IMAGE, BASELINE = RNG.uniform(0, 255, (2, 12, 16, 3)).astype(np.float32)
CONV1_KERNEL, CONV2_KERNEL, HIDDEN_KERNEL, OUTPUT_KERNEL = (
    RNG.normal(0, 1.5 / np.sqrt(np.prod(shape[:-1])), shape).astype(np.float32)
    for shape in [(3, 3, 3, 4), (3, 3, 4, 5), (6 * 8 * 5, 6), (6, 3)]
)
LINEAR = RNG.normal(0, 0.01, IMAGE.shape).astype(np.float32)


def convolve(x, kernel):
    return jax.lax.conv_general_dilated(x[None], kernel, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))[0]


@jax.jit
def compute_features(image):
    x = nn.max_pool(nn.relu(convolve(image / 128 - 1, CONV1_KERNEL)), (2, 2), (2, 2))
    return nn.relu(convolve(x, CONV2_KERNEL))


def compute_logits(x):
    return nn.sigmoid(x.ravel() @ HIDDEN_KERNEL) @ OUTPUT_KERNEL


def compute_score(image):
    return compute_logits(compute_features(image))[1]


def predict(image):
    return nn.softmax(compute_logits(compute_features(image)))


def compute_linear_score(image):
    return jnp.sum(image * LINEAR) + 3


def create_torch_network():
    """Returns a module from `to_torch(image)` to logits. Its layer 6 outputs the result of `compute_features`."""
    torch = pytest.importorskip("torch")
    layers = torch.nn

    class Apply(layers.Module):
        def __init__(self, function):
            super().__init__()
            self.forward = function

    def set_weight(layer, weight):
        layer.weight.data = torch.tensor(weight)
        return layer

    return layers.Sequential(
        Apply(lambda x: x / 128 - 1),
        set_weight(layers.Conv2d(3, 4, 3, padding=1, bias=False), CONV1_KERNEL.transpose(3, 2, 0, 1)),
        layers.ReLU(),
        # Captum's DeepLift hooks conflict on a tensor that two nonlinear layers share, which breaks completeness.
        Apply(torch.clone),
        layers.MaxPool2d(2),
        set_weight(layers.Conv2d(4, 5, 3, padding=1, bias=False), CONV2_KERNEL.transpose(3, 2, 0, 1)),
        layers.ReLU(),
        layers.Flatten(),
        set_weight(
            layers.Linear(240, 6, bias=False), HIDDEN_KERNEL.reshape(6, 8, 5, 6).transpose(3, 2, 0, 1).reshape(6, -1)
        ),
        layers.Sigmoid(),
        set_weight(layers.Linear(6, 3, bias=False), OUTPUT_KERNEL.T),
    ).eval()


def to_torch(image):
    return pytest.importorskip("torch").tensor(image.transpose(2, 0, 1)[None], requires_grad=True)


def to_map(attribution):
    return attribution.detach().numpy()[0].sum(axis=0)

"""Creates a classifier and its initial variables without a config."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import PRNGKeyArray

from mdjax.errors import InputError
from mdjax.networks.backbone import Backbone
from mdjax.networks.backbones import BACKBONES
from mdjax.networks.head import Classifier, Head
from mdjax.networks.pretrained import load_initial_weights
from mdjax.networks.repository_config import REPOSITORY_ADVICE, create_backbone, read_architecture
from mdjax.networks.torch_tensors import IMAGENET_SHAPE
from mdjax.networks.variables import (
    Network,
    Variables,
    get_output_shapes,
    init_random_variables,
    merge_variables,
    nest_variables,
)
from mdjax.system.repositories import get_repository_weights, is_repository


def create_classifier(
    backbone: str | Backbone,
    *,
    num_classes: int,
    hidden: Sequence[int] = (),
    dropout: float = 0.0,
    dtype: DTypeLike = jnp.float32,
) -> Classifier:
    """Returns a Flax module: `backbone`, average pooling, dense layers of the widths `hidden`, and the logits.

    It maps images [batch, height, width, 3] in 0..255 to a named tuple of `logits` [batch, num_classes], `features` and
    `embedding`. `dropout` follows each hidden layer. It computes in `dtype`; parameters and logits stay float32.

    `backbone` is a `Backbone`, a built-in name, or a repository: one on the Hugging Face hub, such as
    "timm/resnet18.a1_in1k", or a directory with its files. A repository's config.json gives the architecture and the
    input normalization, and `init_variables` loads its weights by default.

    >>> create_classifier("resnet50", num_classes=7).head.num_classes
    7
    """
    if isinstance(backbone, str) and is_repository(backbone):
        backbone = create_backbone(read_architecture(backbone)).clone(default_weights=get_repository_weights(backbone))
    elif isinstance(backbone, str):
        if backbone not in BACKBONES:
            raise InputError(
                f'backbone must be a Backbone, {REPOSITORY_ADVICE}, or one of {", ".join(BACKBONES)}; got "{backbone}".'
            )
        backbone = BACKBONES[backbone]()
    if num_classes < 1:
        raise InputError(f"num_classes must be at least 1; got {num_classes}.")
    return Classifier(backbone.clone(dtype=dtype), Head(tuple(hidden), num_classes, dropout, dtype=dtype))


def init_variables(
    key: PRNGKeyArray, network: Network, *, weights: str | None = None, input_shape: tuple[int, ...] = IMAGENET_SHAPE
) -> Variables:
    """Returns initial variables of `network`, for examples of `input_shape`.

    A classifier's backbone is loaded from `weights`: a Hugging Face repository, a .safetensors file, or "random". The
    default is the repository that `create_classifier` was given, or else "random". All other variables are random.

    >>> import jax
    >>> network = create_classifier("densenet_tiny", num_classes=2)
    >>> variables = init_variables(jax.random.key(0), network)
    >>> network.apply(variables, jnp.zeros((4, 32, 32, 3))).logits.shape
    (4, 2)
    """
    if weights is None:
        weights = network.backbone.default_weights if isinstance(network, Classifier) else "random"
    if weights == "random":
        return init_random_variables(key, network, input_shape)
    if not isinstance(network, Classifier):
        raise InputError(f'weights must be "random" for a {type(network).__name__}; got "{weights}".')
    backbone = load_initial_weights(network.backbone, weights, key, input_shape)
    head = init_random_variables(key, network.head, get_output_shapes(network, input_shape).embedding.shape[1:])
    return merge_variables(nest_variables("backbone", backbone), nest_variables("head", head))

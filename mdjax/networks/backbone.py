"""The base class of backbones: a sequence of stages that can be split at any index."""

from typing import ClassVar, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from mdjax.errors import InputError
from mdjax.networks.layers import Affine
from mdjax.networks.lora import enable_lora


class PixelScale(NamedTuple):
    """The per-channel mean and standard deviation that normalize RGB values in 0..1."""

    mean: tuple[float, float, float]
    std: tuple[float, float, float]


IMAGENET_SCALE = PixelScale((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
SYMMETRIC_SCALE = PixelScale((0.5, 0.5, 0.5), (0.5, 0.5, 0.5))


def normalize_pixels(images: Float[Array, "... 3"], scale: PixelScale = IMAGENET_SCALE) -> Float[Array, "... 3"]:
    mean, std = jnp.array(scale.mean), jnp.array(scale.std)
    return Affine(1 / (255 * std), -mean / std)(images.astype(jnp.float32))


class TensorLayout(NamedTuple):
    """How a PyTorch checkpoint differs from a backbone's variables, beyond the order of a kernel's axes."""

    renamings: tuple[tuple[str, str], ...] = ()
    """Regular expressions and their replacements, applied in order to a name such as "stem.0.weight". Variables that
    get the same name are concatenated on the output axis, in the order of the renamings that match them."""
    has_pointwise_convs: bool = False
    """Whether the kernels of dense layers are stored as those of 1x1 convolutions."""


class Stage(NamedTuple):
    output: Float[Array, "batch rows columns channels"]
    tap: Float[Array, "batch rows columns _"]
    """The feature map that a head which pools every stage reads from this stage."""


class Backbone(nn.Module):
    """Maps RGB images, [batch, height, width, 3] in 0..255, to a feature map, [batch, rows, columns, channels].

    A subclass defines `num_stages`, and `stage` or `tapped_stage`. Stage 0 receives normalized pixels in `dtype`.

    `clone(stop=k)` and `clone(start=k)` are the stages before and from `k`. They keep the full backbone's variable
    names, which is how stages are frozen. Layers are named as in the pretrained file, which is how weights are loaded.

    >>> class TwoConvolutions(Backbone):
    ...     num_stages = 2
    ...
    ...     def stage(self, index, x, train):
    ...         return nn.relu(nn.Conv(8, (3, 3), strides=2, dtype=self.dtype, name=f"conv{index}")(x))
    >>> images = jnp.zeros((1, 16, 24, 3))
    >>> features, variables = jax.eval_shape(TwoConvolutions().init_with_output, jax.random.key(0), images)
    >>> features.shape, list(variables["params"])
    ((1, 4, 6, 8), ['conv0', 'conv1'])
    """

    dtype: DTypeLike = jnp.float32
    start: int = 0
    stop: int | None = None
    rematerialize: bool = False
    lora_rank: int = 0
    """The LoRA rank of each dense layer in the stages from `lora_start_stage` on. 0 disables LoRA."""
    lora_start_stage: int = 0
    resize_to: int | None = None
    """If set, images are resized to this height and width before stage 0."""
    pixel_scale_override: PixelScale | None = None
    """Replaces `pixel_scale`, as two repositories of one architecture may normalize differently."""
    default_weights: str = "random"
    """The `weights` that `init_variables` loads if it is given none."""

    pixel_scale: ClassVar[PixelScale] = IMAGENET_SCALE
    unused_tensors: ClassVar[tuple[str, ...]] = ("classifier.",)
    """Name prefixes of the pretrained tensors to ignore, such as the ImageNet classifier's."""

    @property
    def tensor_layouts(self) -> tuple[TensorLayout, ...]:
        """The layouts of the checkpoints that load into this backbone. The first is timm's."""
        return (TensorLayout(),)

    @property
    def input_scale(self) -> PixelScale:
        """The normalization that precedes stage 0."""
        return self.pixel_scale_override or self.pixel_scale

    @property
    def min_size(self) -> int:
        """The minimum image height and width, in pixels, that gives a non-empty feature map."""
        return 1

    @property
    def num_stages(self) -> int:
        raise NotImplementedError

    @property
    def num_spatial_stages(self) -> int:
        """The number of leading stages whose output is spatially aligned with the image."""
        return self.num_stages

    def stage(self, index: int, x: Array, train: bool) -> Array:
        """Applies stage `index` to `x`, [batch, rows, columns, channels]."""
        raise NotImplementedError

    def tapped_stage(self, index: int, x: Array, train: bool) -> Stage:
        """Applies stage `index`. Override it if an intermediate feature map is more informative than the output."""
        output = self.stage(index, x, train)
        return Stage(output, tap=self.over_image(index, output))

    @nn.nowrap
    def over_image(self, index: int, output: Array) -> Array:
        """Returns the spatial part of stage `index`'s `output`, without, for example, a transformer's class token."""
        return output

    def __call__(self, x: Array, train: bool = False) -> Float[Array, "batch rows columns channels"]:
        stages = self.stages(x, train)
        return stages[-1].output if stages else x

    @nn.compact
    def stages(self, x: Array, train: bool = False) -> list[Stage]:
        """Returns the output and tap of each stage from `start` to `stop`."""
        run_stage, stages = type(self).tapped_stage, []
        run_stage = nn.remat(run_stage, static_argnums=(1, 3)) if train and self.rematerialize else run_stage
        for index in range(self.num_stages)[self.start : self.stop]:
            with enable_lora(self.lora_rank * (index >= self.lora_start_stage), train=train):
                stages.append(
                    run_stage(self, index, (x if index else self._preprocess_images(x)).astype(self.dtype), train)
                )
            x = stages[-1].output
        return stages

    @nn.nowrap
    def _preprocess_images(self, images: Array) -> Array:
        if size := self.resize_to:
            images = jax.image.resize(images.astype(jnp.float32), (len(images), size, size, 3), "linear")
        if (size := min(images.shape[1:3])) < self.min_size:
            raise InputError(f"{type(self).__name__} needs a size of at least {self.min_size}, but it is {size}.")
        return normalize_pixels(images, self.input_scale)

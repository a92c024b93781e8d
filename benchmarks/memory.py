"""The device memory that XLA plans for a training step of configs/paper.toml, and with the settings that save some.

Nothing is run. A CPU plans in float32, and an accelerator in bfloat16.

    python -m benchmarks.memory --json memory.json
"""

import json

import jax
import numpy as np
import optax

import mdjax
from benchmarks import train_step
from benchmarks.arguments import create_argument_parser
from mdjax.benchmarking.inputs import create_random_variables
from mdjax.config import NetworkFitConfig, SegmenterConfig
from mdjax.model.pipeline import Pipeline
from mdjax.system import runtime
from mdjax.system.devices import get_training_dtype
from mdjax.training import Batch, compile_train_step, compute_segmentation_loss
from mdjax.training.config_trainer import create_config_trainer

VARIANTS = {"as it is": {}, "micro_batches = 2, rematerialize = true": {"micro_batches": 2, "rematerialize": True}}


def compute_planned_gibibytes(config: mdjax.Config, settings: NetworkFitConfig) -> float:
    if isinstance(settings, SegmenterConfig):
        name, loss_fn = "unet", compute_segmentation_loss
        network = Pipeline(
            config.model_copy(update={"segmenter": settings}), dtype=get_training_dtype()
        ).create_segmenter()
    else:
        name, loss_fn = settings.backbone, optax.softmax_cross_entropy_with_integer_labels
        network = Pipeline(config, dtype=get_training_dtype()).create_classifier(settings)
    inputs, targets = train_step.create_examples(name, settings.batch_size // settings.micro_batches)
    trainer = create_config_trainer(
        network, loss_fn, augmentation=settings.augmentation, micro_batches=settings.micro_batches
    )
    state = trainer.init(create_random_variables(network, inputs.shape[1:]))
    batch = Batch(inputs, targets, np.ones(len(inputs), np.float32))
    plan = compile_train_step(trainer, jax.random.key(0), state, batch).memory_analysis()
    input_output_bytes = plan.argument_size_in_bytes + plan.output_size_in_bytes - plan.alias_size_in_bytes
    return (plan.temp_size_in_bytes + input_output_bytes) / 2**30


def main() -> None:
    options = create_argument_parser(__doc__).parse_args()
    runtime.configure_runtime()
    config, results = mdjax.read_config("paper"), {}
    for name, settings in {"U-Net": config.segmenter, "DenseNet-201": config.classifiers[0]}.items():
        for variant, changes in VARIANTS.items():
            case = f"{name}, batch {settings.batch_size}, {variant}"
            results[case] = compute_planned_gibibytes(config, settings.model_copy(update=changes))
            print(f"{case}: {results[case]:.2f} GiB", flush=True)
    if options.json:
        options.json.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()

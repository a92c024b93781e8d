"""The program as a TensorFlow SavedModel, with its weights as variables."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

from mdjax.data.tfdata import import_tensorflow
from mdjax.errors import InputError
from mdjax.exporting.program import PLATFORMS, Program, ProgramFunction, omit_source_locations

FILE_NAMES: tuple[str, ...] = (
    "saved_model.pb",
    "fingerprint.pb",
    "variables/variables.index",
    "variables/variables.data-00000-of-00001",
)


def require_tensorflow() -> None:
    if find_spec("tensorflow") is None:
        raise InputError(
            "The format saved_model needs TensorFlow, which is not installed and has no build for Python 3.15. "
            "Install mdjax on Python 3.14, or use the format stablehlo."
        )


def write_saved_model(directory: Path, program: Program) -> None:
    """Writes a module that is callable, and whose `serving_default` signature takes the inputs by name."""
    tf = import_tensorflow()
    from jax.experimental import jax2tf  # It imports TensorFlow.

    call = jax2tf.convert(
        program.exported.call,
        polymorphic_shapes=[None, *(", ".join(map(str, spec.shape)) for spec in program.inputs.values())],
        with_gradient=False,
        native_serialization_platforms=PLATFORMS,
    )
    signature = [
        tf.TensorSpec([size if isinstance(size, int) else None for size in spec.shape], spec.dtype, name)
        for name, spec in program.inputs.items()
    ]
    variables = {name: tf.Variable(array, trainable=False, name=name) for name, array in program.weights.items()}

    @tf.function(input_signature=signature, autograph=False)
    def predict(*inputs: Any) -> Any:
        return call(variables, *inputs)

    module = tf.Module()
    module.weights, module.__call__ = list(variables.values()), predict
    options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    with omit_source_locations():
        tf.saved_model.save(module, str(directory), signatures=predict.get_concrete_function(), options=options)


def load_saved_model(directory: Path) -> ProgramFunction:
    return import_tensorflow().saved_model.load(str(directory))

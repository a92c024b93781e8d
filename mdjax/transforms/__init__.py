"""Function transforms: incremental and packed evaluation of image patches, and faster inference.

primitives.py               JAX's primitives, grouped by how the rewrites and DeepLIFT treat them
program.py                  a function as a flat, hashable list of primitive steps
folding.py                  batch norm folded into the preceding layer's weights
cpu_convolutions.py         convolutions as matrix products, where that is faster
inference.py                `optimize_for_inference`, which applies those two rewrites
boxes.py                    the region of an array that a patch can change, and reads of such regions
locality.py                 the input elements that each primitive's outputs depend on
incremental_interpreter.py  `incremental`, which combines all of these
cuts.py                     a function as prefixes, suffixes and a readout
rectifiers.py               the ReLUs of a suffix, and their residuals from the linearization
packed_estimator.py         `packed`, which linearizes the suffixes to evaluate many patches in one pass
"""

from mdjax.transforms.cuts import Branch, CutFunction
from mdjax.transforms.incremental_interpreter import Incremental, Prepared, incremental
from mdjax.transforms.inference import optimize_for_inference
from mdjax.transforms.packed_estimator import packed

__all__ = ["Branch", "CutFunction", "Incremental", "Prepared", "incremental", "optimize_for_inference", "packed"]

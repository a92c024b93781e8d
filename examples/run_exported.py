"""Run the output of `mdjax export` without mdjax, on images of any size.

It needs Pillow, with TensorFlow for saved_model, or with JAX, flatbuffers and safetensors for stablehlo.

mdjax export starter --format stablehlo -o DIRECTORY
python examples/run_exported.py DIRECTORY IMAGE...
"""

import json
import sys
from functools import partial
from io import BytesIO
from pathlib import Path

import numpy as np
from PIL import Image, ImageCms, ImageOps


def read_image(path):
    """Returns upright sRGB pixels. A phone's wide-gamut colors, left as they are, could change the decision."""
    image = ImageOps.exif_transpose(Image.open(path))
    if profile := image.info.get("icc_profile"):
        intent, flags = ImageCms.Intent.RELATIVE_COLORIMETRIC, ImageCms.Flags.BLACKPOINTCOMPENSATION
        image = ImageCms.profileToProfile(
            image, BytesIO(profile), ImageCms.createProfile("sRGB"), intent, "RGB", flags=flags
        )
    return np.asarray(image.convert("RGB"))


directory = Path(sys.argv[1])
description = json.loads((directory / "export.json").read_text())

if description["export_format"] == "saved_model":
    import tensorflow as tf

    predict = tf.saved_model.load(directory)
else:
    import jax
    from safetensors.numpy import load_file

    program = jax.export.deserialize(bytearray((directory / "program.bin").read_bytes()))
    predict = partial(jax.jit(program.call), jax.device_put(load_file(directory / "weights.safetensors")))

# A model that uses age, sex and site takes them second. Zeros mean unknown.
patient = description["inputs"].get("patient_features")
patient_inputs = [np.zeros(patient["shape"], np.float32)] if patient else []

for path in sys.argv[2:]:
    outputs = predict(read_image(path), *patient_inputs)  # Do not resize: the program does.
    print(path, description["decisions"][int(outputs["decision"])], float(outputs["melanoma_probability"]))

"""Add a view: the skin around the lesion.

python examples/own_view.py DATA RUN
"""

import sys

import mdjax


def remove_lesion(image, mask):
    """Takes the image and its mask at 256x256, and returns an image of that size in 0..255."""
    return image * ~mask[..., None]


extensions = mdjax.Extensions(views={"surroundings": remove_lesion})
classifier = {"backbone": "densenet_tiny", "weights": "random", "size": 32, "hidden": [16], "epochs": 3}
config = {"classifiers": [classifier | {"view": "surroundings"}], "committee": {"epochs": 3, "fit_on": "train"}}

data_directory, run_directory = sys.argv[1:]
mdjax.train(mdjax.Config.model_validate(config), data_directory, run_directory, extensions=extensions)
# A saved model holds no code, so loading needs the view again.
model = mdjax.load(run_directory, extensions)

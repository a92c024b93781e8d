"""Draws a synthetic lesion's contour, two of its views and its default evidence map, as in the README.

python examples/draw_evidence.py demo/model docs/drawn-lesion.jpg
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image

import mdjax
from mdjax.data.synthetic import create_synthetic_lesion
from mdjax.report.rendering import MAP_OPACITY, compute_evidence_colors, draw_contour

model, image = mdjax.load(sys.argv[1]), create_synthetic_lesion(21, ("dots", "veil")).image
with TemporaryDirectory() as directory:
    Image.fromarray(image).save(path := Path(directory, "lesion.png"))
    bits = mdjax.explain_photo(path, model, Path(directory, "case"))["photo"]

mask, height = model.segment(image), len(image)
outlined = draw_contour(image, mask)
colors, _ = compute_evidence_colors(bits, opacity=MAP_OPACITY)
overlay = Image.alpha_composite(Image.fromarray(outlined).convert("RGBA"), Image.fromarray(colors)).convert("RGB")
views = [
    Image.fromarray(np.asarray(view(image, mask), np.uint8)).resize((height, height))
    for view in (mdjax.views.border, mdjax.views.color_asymmetry)
]
Image.fromarray(np.hstack([outlined, *views, overlay])).save(sys.argv[2], quality=88)

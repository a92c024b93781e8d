"""Explains the starter model's score for a photo, in memory, and draws the evidence over the photo.

python examples/explain_model.py PHOTO FIGURE.png [MODEL]
"""

import sys

import numpy as np
from matplotlib.figure import Figure

import mdjax

mdjax.configure_runtime()  # Caches the compiled programs, so that a second run starts faster.
photo_path, figure_path, *model_path = sys.argv[1:]
model, photo = mdjax.load(*model_path), mdjax.read_image(photo_path)

prediction = model.predict(photo)
print(f"{prediction.decision}: melanoma probability {prediction.melanoma_probability:.1%}. {prediction.reason}")

# Unlike `explain_photo`, which returns only the maps, this also returns the result of their check.
case = mdjax.explain_photos([photo], model).iloc[0]
if not case["reliable"]:
    sys.exit("The map failed its check. Pass more samples, or exact=True.")
bits = case["maps"]["photo"]  # The sum of the views' maps. Positive values are evidence for melanoma.
print(f"The evidence ranges from {np.nanmin(bits):.2g} to {np.nanmax(bits):.2g} bits.")

figure, limit = Figure(figsize=(10, 4), layout="constrained"), np.nanmax(np.abs(bits))
photo_axes, evidence_axes = figure.subplots(1, 2)
for axes in (photo_axes, evidence_axes):
    extent = axes.imshow(photo).get_extent()
    axes.set_axis_off()
photo_axes.contour(model.segment(photo), levels=[0.5], colors="springgreen")
overlay = evidence_axes.imshow(bits, "bwr", vmin=-limit, vmax=limit, alpha=np.abs(bits) / limit, extent=extent)
figure.colorbar(overlay, label="Evidence for melanoma, in bits")
figure.savefig(figure_path)

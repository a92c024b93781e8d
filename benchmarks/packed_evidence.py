"""The packed estimator on real images: agreement with the exact map, and between seeds.

Agreement is Pearson's correlation over the pixels of the melanoma map, after any refinement.

    python -m benchmarks.packed_evidence starter --data HAM10000 clinics --splits ham.csv clinics.csv --json packed.json
    python -m benchmarks.packed_evidence runs/evidence/ensemble --classifier vgg --region 0.5 --data ... --splits ...
"""

import argparse
from functools import partial
from typing import Any

import numpy as np

from benchmarks import explainers
from mdjax.explain.checked_evidence import compute_agreement
from mdjax.model.attribution import PHOTO, ImageExplainer
from mdjax.model.evidence_maps import (
    compute_evidence_map,
    compute_evidence_maps,
    create_sweep_settings,
    sum_maps_on_photo,
)


def create_central_region(shape: tuple[int, ...], fraction: float) -> np.ndarray:
    rows, columns = (np.abs((np.arange(size) + 0.5) / size - 0.5) <= fraction / 2 for size in shape)
    return np.outer(rows, columns)


def measure_image(explainer: ImageExplainer, options: argparse.Namespace) -> list[dict[str, Any]]:
    """Returns a row for each view, and one for the photo if the exact maps cover it."""
    target = explainer.classes.index("MEL")
    settings = create_sweep_settings(options.window, options.stride, options.samples)
    compute_maps = partial(
        compute_evidence_maps, explainer, settings=settings, target=target, keep_samples=bool(options.samples)
    )
    maps, other_maps = (compute_maps(explainer.views, seed=seed) for seed in (0, 1))
    rows = {
        view: {
            "view": view,
            "between_seeds": compute_agreement(
                maps[view].evidence.bits[..., target], other_maps[view].evidence.bits[..., target]
            ),
            **{f"{name}_check": value for name, value in maps[view].agreement._asdict().items()},
            "is_refined": float(maps[view].settings not in (settings, None)),
        }
        for view in maps
    }
    exact_maps = {}
    for view in explainer.views if options.region else []:
        final_settings, shape = maps[view].settings, explainer.get_map_shape(view)
        assert final_settings
        region = create_central_region(shape, options.region)
        exact_settings = final_settings._replace(exact=True)
        exact_maps[view] = compute_evidence_map(explainer, view, exact_settings, region=region)
        rows[view]["with_exact"] = compute_agreement(
            maps[view].evidence.bits[..., target], exact_maps[view].bits[..., target]
        )
    if exact_maps and options.region == 1:
        exact_bits = sum_maps_on_photo(explainer, exact_maps, target).evidence.bits[..., target]
        rows[PHOTO]["with_exact"] = compute_agreement(maps[PHOTO].evidence.bits[..., target], exact_bits)
    return list(rows.values())


def main() -> None:
    parser = explainers.create_argument_parser(__doc__, image_count=4)
    parser.add_argument("--stride", type=int)
    parser.add_argument("--samples", type=int)
    parser.add_argument("--region", type=float, default=1, help="the side of the exact map's central box; 0 skips it")
    options = parser.parse_args()
    rows = [
        {"image": image_id, **row}
        for image_id, explainer in explainers.create_explainers(options)
        for row in measure_image(explainer, options)
    ]
    explainers.report_rows(rows, by="view", path=options.json)


if __name__ == "__main__":
    main()

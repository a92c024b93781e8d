"""The error of an evidence map in each dtype against float32 at the highest precision, and its sampling noise.

Both are relative L2 distances over the maps of all classes.
A dtype passes on an image if its error is within 5%, or within the noise.

    python -m benchmarks.precision RUN/model --data HAM10000 --splits SPLITS.csv --json precision.json
"""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np

from benchmarks import explainers
from mdjax.explain.windows import get_window_corners
from mdjax.model.evidence_maps import SweepSettings, compute_evidence_map

TOLERANCE = 0.05


def main() -> None:
    parser = explainers.create_argument_parser(__doc__, image_count=3)
    parser.add_argument("--windows", type=int, default=24, help="windows to sample from the view")
    parser.add_argument("--samples", type=int, default=10)
    parser.add_argument("--formats", nargs="+", default=["float32", "float16", "bfloat16"], help="at default precision")
    options = parser.parse_args()
    rows = []
    for image_id, explainer in explainers.create_explainers(options):
        view = explainer.views[0]
        region = np.zeros(explainer.lesion.views[view].shape[:2], bool)
        corners = get_window_corners(region.shape, options.window, options.window)
        region[tuple(np.random.default_rng(0).permutation(corners)[: options.windows].T)] = True
        settings = SweepSettings(options.window, options.window, options.samples, exact=True)
        runs = [
            ("float32", "highest", 0),
            ("float32", "default", 1),
            *((name, "default", 0) for name in options.formats),
        ]
        maps = (
            compute_evidence_map(
                replace(explainer, dtype=jnp.dtype(name), precision=precision), view, settings, region=region, seed=seed
            ).bits
            for name, precision, seed in runs
        )
        reference_map, resampled_map, *low_precision_maps = (evidence_map[region] for evidence_map in maps)
        # The difference of two independent maps has twice the variance of one.
        noise = np.linalg.norm(resampled_map - reference_map) / np.linalg.norm(reference_map) / np.sqrt(2)
        for name, evidence_map in zip(options.formats, low_precision_maps, strict=True):
            error = np.linalg.norm(evidence_map - reference_map) / np.linalg.norm(reference_map)
            passes = error <= max(TOLERANCE, noise)
            rows.append({"image": image_id, "format": name, "error": error, "noise": noise, "passes": passes})
    explainers.report_rows(rows, by="format", path=options.json)


if __name__ == "__main__":
    main()

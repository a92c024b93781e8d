"""How a model's decisions change when a data set's masks replace the segmenter's, on which its threshold was set.

It takes one image of each validation melanoma that has a mask, and a seeded sample of as many other lesions.

    python -m benchmarks.supplied_masks --data HAM10000 --splits splits.csv
"""

import json
from pathlib import Path

import numpy as np
import pandas as pd

import mdjax
from benchmarks.arguments import create_argument_parser
from benchmarks.validation import predict_images, read_lesions
from mdjax.data.label_sets import is_other_cancer
from mdjax.system.devices import map_in_threads


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--splits", type=Path, required=True, help="Columns: image, split.")
    parser.add_argument("--model", help="By default, the starter model.")
    options = parser.parse_args()
    mdjax.configure_runtime()
    lesions = read_lesions(options.data, options.splits).query("mask_path != ''")
    lesions = lesions.groupby("melanoma").head(lesions["melanoma"].sum())
    if lesions.empty:
        parser.error(f"{options.data} has no validation melanoma with a mask")
    is_melanoma = lesions["melanoma"].to_numpy(bool)
    is_benign = ~is_melanoma & ~is_other_cancer(lesions)

    model = mdjax.load(options.model).for_photos(2 * len(lesions))
    with_masks = map_in_threads(
        lambda row: model.prepare(mdjax.read_image(row.path), mdjax.read_mask(row.mask_path)), lesions.itertuples()
    )
    predictions = {
        "segmenter": predict_images(model, map(mdjax.read_image, lesions["path"])),
        "supplied": model.predict_lesions(with_masks),
    }
    log_odds = {name: np.array([row.scores.score for row in rows], float) for name, rows in predictions.items()}
    results = {}
    for name, rows in predictions.items():
        is_cleared = np.array([row.decision == "melanoma_unlikely" for row in rows])
        changes = log_odds[name] - log_odds["segmenter"]
        results[name] = {
            "melanomas": int(is_melanoma.sum()),
            "benign": int(is_benign.sum()),
            "sensitivity": 1 - is_cleared[is_melanoma].mean(),
            "benign_cleared": is_cleared[is_benign].mean(),
            "melanoma_log_odds_change": changes[is_melanoma].mean(),
            "benign_log_odds_change": changes[is_benign].mean(),
        }
    print(pd.DataFrame(results).round(3).to_string())
    if options.json:
        options.json.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()

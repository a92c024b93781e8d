"""How often `mdjax compare` accepts an alignment: for two images of one lesion, and for images of two lesions.

It uses the ground-truth masks, and excludes near-duplicates, which are trivial to align.

    python -m benchmarks.alignment --data HAM10000 --splits splits.csv --part validation
"""

import json
from pathlib import Path

import numpy as np
import pandas as pd

import mdjax
from benchmarks.arguments import create_argument_parser
from mdjax.commands.held_out_examples import select_split
from mdjax.data.images import read_image, read_mask
from mdjax.evaluation.alignment import MIN_MATCH_SCORE, align_images
from mdjax.system.devices import map_in_threads


def compute_match_score(pair: tuple[pd.Series, pd.Series]) -> float:
    first, second = ((read_image(row["path"]), read_mask(row["mask_path"])) for row in pair)
    return align_images(*first, *second).match


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--splits", type=Path, required=True)
    parser.add_argument("--part", default="validation")
    parser.add_argument("--pairs", type=int, default=100)
    options = parser.parse_args()
    mdjax.configure_runtime()
    examples = select_split(options.data, None, options.splits, options.part, default="").examples
    distinct_examples = examples[(examples["copy_of"] == "") | ~examples["copy_of"].duplicated()]
    lesion_pairs = [
        (rows.iloc[0], rows.iloc[1])
        for _, rows in distinct_examples.query("lesion != ''").groupby("lesion")
        if len(rows) > 1
    ]
    same_lesion_pairs = lesion_pairs[: options.pairs]
    pairs_by_kind = {
        "one lesion": same_lesion_pairs,
        "two lesions": [
            (same_lesion_pairs[index][0], same_lesion_pairs[index - 1][1]) for index in range(len(same_lesion_pairs))
        ],
    }
    scores_by_kind = {kind: list(map_in_threads(compute_match_score, pairs)) for kind, pairs in pairs_by_kind.items()}
    for kind, scores in scores_by_kind.items():
        quantiles = np.quantile(scores, [0, 0.1, 0.25, 0.5, 0.9, 1]).round(2)
        accepted_count = np.sum(np.array(scores) >= MIN_MATCH_SCORE)
        print(f"{kind}: {accepted_count} of {len(scores)} are accepted. Quantiles: {quantiles}")
    if options.json:
        options.json.write_text(json.dumps(scores_by_kind))


if __name__ == "__main__":
    main()

"""Trains heads on the papers' frozen backbones, from a few hundred images, as subjects of the evidence benchmarks.

It writes `ensemble/`, VGG16 and ResNet-50 fused by trees, and `densenet/`, DenseNet-201 under a committee.

    python -m benchmarks.evidence_models --data HAM10000 --splits SPLITS.csv -o runs/evidence
"""

import argparse
from pathlib import Path

import mdjax
from benchmarks.validation import read_lesions

HEAD = {"view": "whole", "frozen_stages": "all", "hidden": [128], "normalize": True}
HEAD |= {"learning_rate": 1e-3, "weight_decay": 1, "epochs": 15, "monitor": "none"}


def create_classifier(name: str, backbone: str, size: int) -> dict:
    return HEAD | {"name": name, "backbone": backbone, "weights": f"timm/{backbone}.tv_in1k", "size": size}


CONFIGS = {
    "ensemble": {
        "task": "diagnosis",
        "classifiers": [create_classifier("vgg", "vgg16", 224), create_classifier("resnet", "resnet50", 224)],
        "trees": {"leaves": 4, "min_leaf_examples": 20, "feature_fraction": 0.02},
    },
    "densenet": {
        "classifiers": [create_classifier("densenet", "densenet201", 256)],
        "committee": {"learning_rate": 1e-3, "weight_decay": 3},
    },
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--splits", type=Path, required=True, help="only its train split is used")
    parser.add_argument("--per-class", type=int, default=60)
    parser.add_argument("--output", "-o", type=Path, required=True)
    options = parser.parse_args()
    mdjax.configure_runtime()
    mdjax.install_log_handler()
    lesions = read_lesions(options.data, options.splits, "train").groupby("diagnosis").head(options.per_class)
    options.output.mkdir(parents=True, exist_ok=True)
    table = lesions[["path", "diagnosis"]].assign(path=[Path(path).absolute() for path in lesions["path"]])
    table.rename(columns={"path": "image"}).to_csv(options.output / "lesions.csv", index=False)
    for name, config in CONFIGS.items():
        mdjax.train(
            mdjax.Config.model_validate(config), options.output / "lesions.csv", options.output / name, score_test=False
        )


if __name__ == "__main__":
    main()

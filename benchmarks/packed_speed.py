"""Corrupted images per second that a packed map stands for, beside Captum's `Occlusion` on the same backbones.

A map stands for one image for each sample of each window. Its time is without compilation and without refinement.

    python -m benchmarks.packed_speed starter PHOTO --json packed.json
    python -m benchmarks.packed_speed runs/evidence/ensemble PHOTO --classifier vgg
"""

import argparse
from functools import partial
from pathlib import Path

import mdjax
from benchmarks.arguments import create_argument_parser
from mdjax.benchmarking import harness, reporting
from mdjax.benchmarking.harness import Contender, Work
from mdjax.config import ClassifierConfig

WINDOW = 15


def read_classifiers(options: argparse.Namespace) -> list[ClassifierConfig]:
    return mdjax.load(options.model).card.config.select_classifiers(options.classifier)


def create_mdjax_work(options: argparse.Namespace, view: str, samples: int) -> Work:
    mdjax.configure_runtime()
    from mdjax.explain.windows import get_window_corners
    from mdjax.model.attribution import ImageExplainer
    from mdjax.model.evidence_maps import compute_evidence_map, create_sweep_settings

    model, image = mdjax.load(options.model), mdjax.read_image(options.photo)
    explainer = ImageExplainer(model, image, model.prepare(image), options.classifier)
    settings, is_visible = create_sweep_settings(WINDOW, samples=samples), explainer.find_visible_pixels(view)
    window_count = len(get_window_corners(is_visible.shape, WINDOW, settings.stride, is_visible))
    return Work(partial(compute_evidence_map, explainer, view, settings), window_count * samples)


def create_captum_work(classifiers: list[ClassifierConfig], on_gpu: bool) -> Work:
    from benchmarks import evidence_peers

    backbones = [classifier.backbone for classifier in classifiers]
    stage_counts = [classifier.pooled_stages for classifier in classifiers]
    model = evidence_peers.Ensemble(backbones, feature_count=128, class_count=7, stage_counts=stage_counts)
    return evidence_peers.create_occlusion_work(model, size=classifiers[0].size, window=WINDOW, on_gpu=on_gpu)


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("photo", type=Path)
    parser.add_argument("--classifier", help="explain this classifier's output instead of the fused output")
    parser.add_argument("--samples", type=int, nargs="+", default=[2, 10])
    options = parser.parse_args()
    machine, measurements = harness.run_in_fresh_process(harness.describe_machine), []
    classifiers, on_gpu = harness.run_in_fresh_process(read_classifiers, options), machine["backend"] == "gpu"
    for view in dict.fromkeys(classifier.view for classifier in classifiers):
        view_classifiers = [classifier for classifier in classifiers if classifier.view == view]
        contenders = [
            Contender(f"mdjax, {samples} samples", create_mdjax_work, (options, view, samples))
            for samples in options.samples
        ]
        contenders.append(Contender("Captum", create_captum_work, (view_classifiers, on_gpu)))
        measurements += harness.compare_throughput(view, contenders, alternate=not on_gpu, seconds=12)
    reporting.report_measurements(measurements, machine, unit="Images", path=options.json)


if __name__ == "__main__":
    main()

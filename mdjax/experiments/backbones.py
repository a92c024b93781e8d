"""Tables 2 and 3: compares backbones on the whole view. Each repeat of the first round counts as a fold."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from mdjax.config import ClassifierConfig
from mdjax.errors import InputError
from mdjax.experiments import paper
from mdjax.experiments.experiment_config import ExperimentConfig, replace_backbone
from mdjax.experiments.experiment_datasets import ExperimentDatasets
from mdjax.experiments.fold_jobs import FoldJob, FoldResult
from mdjax.experiments.fold_metrics import aggregate_run_metrics, compute_mean_and_std, extract_runs
from mdjax.experiments.fold_trainer import FoldTrainer
from mdjax.experiments.tables import Findings, Row, Table

FIRST_CAPTION = "Trainings from different seeds on one split, without class weights. Decisions are at 0.5."
SECOND_CAPTION = (
    "Cross-validation, with the config's class balancing. Decisions are at 0.5. Our minutes are those that a fold took "
    "in this run, with all that the store did not yet hold. The paper's are on a GeForce GTX 1080."
)


def get_settings(spec: ExperimentConfig) -> dict[str, Any]:
    rounds = [
        {name: classifier.weights for name, classifier in classifiers.items()} for classifiers in _get_rounds(spec)
    ]
    design = spec.design.backbones
    return {
        "classifier": _get_base_classifier(spec).model_dump(exclude={"backbone", "weights"}),
        "experiment": {"folds": spec.design.folds, "repeats": design.repeats, "scored": design.scored}
        | {"first_round": list(rounds[0]), "second_round": list(rounds[1])},
        "weights": rounds[0] | rounds[1],
    }


def plan_jobs(spec: ExperimentConfig, datasets: ExperimentDatasets) -> list[FoldJob]:
    config, design = spec.config, spec.design
    single_split = datasets.create_single_split(config, design.backbones.scored)
    folds = datasets.create_folds(config, design.folds, config.splits.by)
    first_round, second_round = _get_rounds(spec)
    jobs = []
    for name, classifier in first_round.items():
        for repeat in range(design.backbones.repeats):
            compute = partial(FoldTrainer.compute_scores, settings=classifier, examples=single_split, repeat=repeat)
            jobs.append(FoldJob(f"round1-{name}", repeat + 1, compute, [classifier]))
    for name, classifier in second_round.items():
        for fold, examples in enumerate(folds, 1):
            compute = partial(FoldTrainer.compute_scores, settings=classifier, examples=examples)
            jobs.append(FoldJob(f"round2-{name}", fold, compute, [classifier]))
    return jobs


def compute_findings(spec: ExperimentConfig, datasets: ExperimentDatasets, results: Sequence[FoldResult]) -> Findings:
    def create_row(round_number: int, name: str, columns: Sequence[str], reported: dict[str, paper.Reported]) -> Row:
        backbone_results = [result for result in results if result.name == f"round{round_number}-{name}"]
        metrics = aggregate_run_metrics(extract_runs(backbone_results), columns)
        if backbone_results and "minutes" in columns:
            metrics["minutes"] = compute_mean_and_std(result.seconds / 60 for result in backbone_results)
        return Row({"backbone": name, "runs": len(backbone_results)}, metrics, reported.get(name, {}))

    first_round, second_round = _get_rounds(spec)
    first_rows = [create_row(1, name, paper.METRICS_AT_HALF, paper.TABLE_2) for name in first_round]
    second_rows = [create_row(2, name, paper.SECOND_ROUND_METRICS, paper.TABLE_3) for name in second_round]
    return Findings(
        [
            Table("table2", "Table 2: backbones, first round", FIRST_CAPTION, first_rows),
            Table("table3", "Table 3: backbones, second round", SECOND_CAPTION, second_rows),
        ]
    )


def _get_base_classifier(spec: ExperimentConfig) -> ClassifierConfig:
    return spec.get_whole_view_classifier(spec.design.backbones.classifier, "backbones.classifier")


def _get_rounds(spec: ExperimentConfig) -> tuple[dict[str, ClassifierConfig], dict[str, ClassifierConfig]]:
    """Returns the classifiers of the first and the second round, by backbone name."""
    design, base_classifier = spec.design.backbones, _get_base_classifier(spec)

    def create_classifiers(specifications: Sequence[str], **overrides: str) -> dict[str, ClassifierConfig]:
        classifiers = [
            replace_backbone(base_classifier, specification).model_copy(update=overrides)
            for specification in spec.backbones or specifications
        ]
        if len(classifiers_by_name := {classifier.backbone: classifier for classifier in classifiers}) < len(
            classifiers
        ):
            raise InputError(
                f"Each backbone may occur once per round; got {', '.join(spec.backbones or specifications)}."
            )
        return classifiers_by_name

    return create_classifiers(design.first_round, balance="none"), create_classifiers(design.second_round)

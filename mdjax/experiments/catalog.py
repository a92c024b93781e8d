"""The experiments, by name and by the names of the paper's tables."""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from mdjax.errors import InputError
from mdjax.experiments import backbones, committee_results, committees, leak, segmenters
from mdjax.experiments.experiment_config import ExperimentConfig
from mdjax.experiments.experiment_datasets import ExperimentDatasets
from mdjax.experiments.fold_jobs import FoldJob, FoldResult
from mdjax.experiments.tables import Findings


class Experiment(NamedTuple):
    name: str
    aliases: tuple[str, ...]
    title: str
    options: frozenset[str]
    """The experiment-specific command-line options that it accepts."""
    get_settings: Callable[[ExperimentConfig], dict[str, Any]]
    plan_jobs: Callable[[ExperimentConfig, ExperimentDatasets], list[FoldJob]]
    compute_findings: Callable[[ExperimentConfig, ExperimentDatasets, Sequence[FoldResult]], Findings]

    def get_all_settings(self, spec: ExperimentConfig) -> dict[str, dict[str, Any]]:
        """Returns everything but the data that the results depend on, by section, as JSON values."""
        config = spec.config
        splits = {"seed": config.seed, "set_aside": spec.design.set_aside} | config.splits.model_dump(exclude={"test"})
        return json.loads(json.dumps({"splits": splits} | self.get_settings(spec)))


_COMMITTEES = Experiment(
    "committees",
    ("table4", "table5", "table6", "table7", "figure4", "figure5"),
    "The views and their committees",
    frozenset({"--backbone", "--veil-data"}),
    committees.get_settings,
    committees.plan_jobs,
    committee_results.compute_findings,
)
WEAKER_BACKBONE = _COMMITTEES._replace(
    name="weaker-backbone", aliases=("section4.8",), title="The views and their committees, on a weaker backbone"
)
EXPERIMENTS = (
    Experiment(
        "segmenters",
        ("table1",),
        "The U-Net with and without ECA",
        frozenset({"--test-data"}),
        segmenters.get_settings,
        segmenters.plan_jobs,
        segmenters.compute_findings,
    ),
    Experiment(
        "backbones",
        ("table2", "table3"),
        "Backbones",
        frozenset({"--backbone"}),
        backbones.get_settings,
        backbones.plan_jobs,
        backbones.compute_findings,
    ),
    _COMMITTEES,
    WEAKER_BACKBONE,
    Experiment(
        "leak", (), "The leak", frozenset({"--backbone"}), leak.get_settings, leak.plan_jobs, leak.compute_findings
    ),
)


def find_experiment(name: str) -> Experiment:
    def normalize_name(text: str) -> str:
        return re.sub(r"[\W_]", "", text.lower())

    for experiment in EXPERIMENTS:
        if normalize_name(name) in map(normalize_name, (experiment.name, *experiment.aliases)):
            return experiment
    names = ", ".join(experiment.name for experiment in EXPERIMENTS)
    raise InputError(f'There is no experiment "{name}". Use one of {names}, or a table\'s name, such as table4.')

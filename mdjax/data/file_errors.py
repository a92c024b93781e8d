"""Attributes errors to single examples, for the commands that skip an unreadable file instead of stopping."""

from collections.abc import Sequence

import pandas as pd

from mdjax.data.problems import Problem


def assign_file_errors(examples: pd.DataFrame, problems: Sequence[Problem]) -> tuple[pd.DataFrame, list[Problem]]:
    """Moves the errors about an example's image or mask into the column `error`, which is otherwise "".

    Returns the examples and the other problems, which include an error about several files, such as a label conflict.
    """
    paths = {*examples["path"], *examples["mask_path"]} - {""}
    errors_by_path: dict[str, str] = {}
    other_problems = []
    for problem in problems:
        if problem.severity == "error" and len(problem.files) == 1 and problem.files[0] in paths:
            errors_by_path.setdefault(problem.files[0], problem.message)
        else:
            other_problems.append(problem)
    errors = [
        errors_by_path.get(path) or errors_by_path.get(mask_path, "")
        for path, mask_path in zip(examples["path"], examples["mask_path"], strict=True)
    ]
    return examples.assign(error=errors), other_problems

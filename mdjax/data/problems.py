"""Errors and warnings about a data set, collected so that they can be reported together."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Literal, NamedTuple, Self

from mdjax.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

Severity = Literal["error", "warning"]
PROBLEMS_FILE = "check-problems.csv"
"""What `mdjax check` writes, perhaps into the data set, where it is not one of the tables."""


class _ProblemFields(NamedTuple):
    severity: Severity
    message: str


class Problem(_ProblemFields):
    """An error stops training; a warning does not. The message is one line, and ends with the remedy.

    `files` has every file or table row concerned, of which the message may name only the first. It is not part of the
    tuple, so that a problem unpacks as `severity, message`.
    """

    files: tuple[str, ...] = ()

    def __new__(cls, severity: Severity, message: str, files: Iterable[object] = ()) -> Self:
        problem = super().__new__(cls, severity, message)
        problem.files = tuple(map(str, files))
        return problem


class FileListError(InputError):
    """An error about more `files` than its message names."""

    def __init__(self, message: str, files: Iterable[object] = ()) -> None:
        super().__init__(message)
        self.files = tuple(files)


@contextmanager
def collect_errors(problems: list[Problem], location: str = "", *, file: object = None) -> Iterator[None]:
    """Suppresses an `InputError` from the block and appends it to `problems`, prefixed with `location`.

    The problem concerns `file`, or else `location`.
    """
    try:
        yield
    except InputError as error:
        files = error.files if isinstance(error, FileListError) else filter(None, [file or location])
        problems.append(Problem("error", f"{location}: {error}" if location else str(error), files))


def list_example_files(examples: "pd.DataFrame") -> list[str]:
    """Returns the `files` of a problem with `examples`: their paths, or their ids in a table without paths."""
    return list(examples["path" if "path" in examples else "image"])


def remove_directory(problem: Problem, directory: os.PathLike[str]) -> Problem:
    """Returns `problem` with its paths relative to `directory`."""
    prefix = f"{directory}{os.sep}"
    message = problem.message.removeprefix(f"{directory}: ").replace(prefix, "")
    return Problem(problem.severity, message, (file.removeprefix(prefix) for file in problem.files))


def sort_problems(problems: Iterable[Problem]) -> list[Problem]:
    """Returns `problems` with the errors first."""
    return sorted(problems, key=lambda problem: problem.severity)


def raise_first_error(problems: Iterable[Problem]) -> None:
    """Raises `InputError` with the first error in `problems` and the number of others, if there is any."""
    errors = [problem.message for problem in problems if problem.severity == "error"]
    if len(errors) > 1:
        raise InputError(f"{errors[0]} `mdjax check` lists this and {len(errors) - 1} more.")
    if errors:
        raise InputError(errors[0])


def format_truncated_list(names: Iterable[object], limit: int = 3) -> str:
    """Joins the first `limit` of `names` and counts the rest.

    >>> format_truncated_list("abcde")
    'a, b, c and 2 more'
    """
    names = list(names)
    return ", ".join(map(str, names[:limit])) + (f" and {len(names) - limit} more" if len(names) > limit else "")

"""Reads predefined splits: a split file, a column, directories such as train/, or derm7pt's index files."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from functools import cache
from pathlib import Path

import pandas as pd

from mdjax.data.file_discovery import get_name_key, normalize_text
from mdjax.data.groups import find_groups
from mdjax.data.problems import Problem, collect_errors, format_truncated_list, list_example_files
from mdjax.data.same_stem_paths import group_by_name_key
from mdjax.data.tables import Row, Table, normalize_column_name, read_table
from mdjax.errors import InputError
from mdjax.system.files import FORMULA_PATTERN

# Ordered from the least to the most strictly held out.
SPLITS = ("train", "validation", "calibration", "test")
LEFT_OUT = "left out"
IS_IN_PATH_ORDER = "is_in_path_order"
"""The key in `examples.attrs` that says whether the images were listed by path, and not by the rows of a table."""

_SPLIT_PATTERNS = {
    "train": "train(ing)?",
    "validation": "val|valid|validation|validate|dev",
    "calibration": "cal|calib|calibration",
    "test": "test(ing)?|h[eo]ldout",
}
_ISIC_DIRECTORY = re.compile(r"(?:ISIC|ISBI)[-_]?20\d\d(?:_.*)?_(Training|Validation|Test)_.*", re.IGNORECASE)


@cache
def parse_split_name(word: str) -> str:
    """Returns the name in `SPLITS` that `word` stands for, such as "validation" for "Val set", or ""."""
    key = re.sub(r"(set|data|images|cohort)$", "", normalize_column_name(word))
    return next((split for split in SPLITS if re.fullmatch(_SPLIT_PATTERNS[split], key)), "")


def split_by_name_token(name: str) -> tuple[str, str]:
    """Returns the one split that a word in `name` stands for, or "", and the other words.

    >>> split_by_name_token("derm12345_train_part_1"), split_by_name_token("train_test_split")
    (('train', 'derm 12345 part 1'), ('', 'split'))
    """
    tokens = re.findall(r"\d+|[^\W\d_]+", normalize_text(name))
    splits = set(map(parse_split_name, tokens)) - {""}
    return splits.pop() if len(splits) == 1 else "", " ".join(token for token in tokens if not parse_split_name(token))


def get_stated_split(table: Table, row: Mapping[str, str]) -> str:
    """Returns the split cell of `row`. An unknown value is no error in a column like "part", which may be a site."""
    if (word := table.get_cell(row, "split")) and table.roles["split"][0] in ("split", "partition"):
        try:
            _require_split_name(word)
        except InputError as error:
            raise InputError(f"{error} If this column is not a split, rename it.") from None
    return word


def infer_directory_splits(images: Collection[Path], root: Path) -> dict[Path, str]:
    """Returns the split of each image that is under a directory such as train/.

    A single such directory with every image is not a split: all labeled images of ISIC 2020 are in train/.
    """
    depth = len(root.parts)
    paths = {image: image.parts[depth:-1] for image in images if image.parts[:depth] == root.parts}
    splits_by_path = _find_directory_splits(set(paths.values()))
    splits = {image: splits_by_path[path] for image, path in paths.items() if splits_by_path[path]}
    return splits if len(set(splits.values())) > 1 or len(splits) < len(images) else {}


def _find_directory_splits(paths: set[tuple[str, ...]]) -> dict[tuple[str, ...], str]:
    """Returns the split of the innermost directory on each path that names one, or "".

    A longer name such as train_sep counts only where most of its siblings name a split too, and not all the same one.
    """
    names_by_parent = defaultdict(set)
    for path in paths:
        for depth, name in enumerate(path):
            names_by_parent[path[:depth]].add(name)
    splits: dict[tuple[str, ...], str] = {}
    for parent, names in names_by_parent.items():
        exact_splits = {name: parse_split_name(_ISIC_DIRECTORY.sub(r"\1", name)) for name in names}
        token_splits = {name: exact_splits[name] or split_by_name_token(name)[0] for name in names}
        named_splits = list(filter(None, token_splits.values()))
        is_split_level = len(set(named_splits)) > 1 and len(named_splits) > len(names) / 2
        splits |= {(*parent, name): split for name, split in (token_splits if is_split_level else exact_splits).items()}
    return {path: next(filter(None, (splits[path[:depth]] for depth in range(len(path), 0, -1))), "") for path in paths}


def read_index_file_splits(table: Table, rows: Mapping[int, Row], problems: list[Problem]) -> dict[int, str]:
    """Returns the split of each row number, from derm7pt's files of 0-based indices such as valid_indexes.csv."""
    if "derm" not in table.column_names:
        return {}
    splits: dict[int, str] = {}
    row_numbers = {str(row_index): row_number for row_index, row_number in enumerate(rows)}
    for path in sorted(table.path.parent.glob("*_indexes.csv")):
        if split := parse_split_name(path.name.removesuffix("_indexes.csv")):
            index_table = read_table(path, {"image": "indexes"})
            for line_number, row in index_table.rows.items():
                with collect_errors(problems, index_table.format_location(line_number)):
                    if (index := row["indexes"]) not in row_numbers:
                        raise InputError(
                            f'{table.path.name} has no row "{index}". Restore it, or remove the index files.'
                        )
                    if splits.setdefault(row_numbers[index], split) != split:
                        raise InputError(f"{index} is in another index file too. Keep one.")
    return splits


def get_predefined_splits(
    examples: pd.DataFrame, split_file: Path | None, *, whole_groups: bool = True
) -> tuple[pd.Series | None, list[Problem]]:
    """Returns the split of each example, from `split_file` or else `stated_split`, and its problems.

    The splits are None if there is neither. With `whole_groups`, a lesion, a patient or identical files in two splits
    are an error. Near-duplicates are only inferred, and may be unknown to the split's author, so those in the earlier
    of `SPLITS` become `LEFT_OUT`.
    """
    problems: list[Problem] = []
    source = split_file or "The predefined split"
    splits = (
        _parse_stated_splits(examples, problems)
        if split_file is None
        else read_split_file(split_file, examples, problems)
    )
    if splits is None:
        return None, problems
    examples = examples.assign(split=splits, group=find_groups(examples))
    id_groups = pd.Series(find_groups(examples.drop(columns="copy_of", errors="ignore")), examples.index)
    rank = splits.map({split: rank for rank, split in enumerate(SPLITS)}).fillna(-1)
    max_rank, max_id_rank = (rank.groupby(groups).transform("max") for groups in (examples["group"], id_groups))
    # A run's splits.csv has no rows for the images that the run dropped.
    is_left_out = (max_id_rank < max_rank) & (whole_groups | (splits == ""))

    if len(missing_ids := examples.loc[(splits == "") & ~is_left_out, "image"]) and not problems:
        description = "has no row for" if split_file else "has no split for"
        directories = dict.fromkeys(Path(path).parent for path in examples.reindex(missing_ids.index).get("path", ()))
        location = f" (in {format_truncated_list(directories)})" if directories else ""
        problems.append(
            Problem(
                "error",
                f"{source}: {description} {format_truncated_list(missing_ids)}{location}. Give every image a split.",
                list_example_files(examples.loc[missing_ids.index]),
            )
        )
    if whole_groups:
        group_splits = examples.assign(group=id_groups)[splits != ""].drop_duplicates(["group", "split"])
        group_positions = examples.groupby(id_groups).indices
        for group, rows in group_splits[group_splits["group"].duplicated(keep=False)].groupby("group"):
            names = " and ".join(rows["image"] + " (" + rows["split"] + ")")
            message = f"{source}: {names} share a lesion, a patient or their content. Keep them in one split."
            problems.append(Problem("error", message, list_example_files(examples.iloc[group_positions[group]])))
    if is_left_out.any():
        message = (
            f"{source}: divides near-duplicates, so training drops those in the earlier split: "
            f"{format_truncated_list(examples.loc[is_left_out, 'image'], 10)}. To keep them, move them to one split."
        )
        problems.append(Problem("warning", message, list_example_files(examples[is_left_out])))
    return splits.mask(is_left_out, LEFT_OUT), problems


def _require_split_name(word: str) -> str:
    if split := parse_split_name(word):
        return split
    raise InputError(f'"{word}" is not a split. Use one of {", ".join(SPLITS)}.')


def _parse_stated_splits(examples: pd.DataFrame, problems: list[Problem]) -> pd.Series | None:
    """Returns the parsed `stated_split` column, or None if it names no split, as with a column of body parts."""
    words = examples.get("stated_split", ())
    if not any(map(parse_split_name, words)):
        return None
    for word, image in zip(words, examples["image"], strict=True):
        if word:
            with collect_errors(problems, f"The label table's split for {image}", file=image):
                _require_split_name(word)
    return examples["stated_split"].map(parse_split_name)


def read_split_file(path: Path, examples: pd.DataFrame, problems: list[Problem]) -> pd.Series:
    """Returns the split of each example in the split file at `path`, or "" if it has no row."""
    table = read_table(path)
    if "split" not in table.roles:
        raise InputError(f'{path}: has no column "split". A split file has the columns "image" and "split".')
    ids = examples["image"].map(normalize_text)
    known_ids, ids_by_path = set(ids), dict(zip(map(Path, examples.get("path", ())), ids, strict=False))
    paths_by_name = group_by_name_key(ids_by_path)
    splits_by_id: dict[str, str] = {}
    for row_number, row in table.iterate_rows():
        with collect_errors(problems, table.format_location(row_number)):
            if not (name := table.get_cell(row, "image")):
                raise InputError("the image name is blank. Fill it in, or remove the row.")
            if normalize_text(name) not in known_ids:
                name = re.sub(f"^'(?={FORMULA_PATTERN})", "", name)  # `write_csv` guards names that look like formulas.
            split = _require_split_name(table.get_cell(row, "split"))
            matching_paths = paths_by_name[get_name_key(name)].match_path(name)
            if normalize_text(name) in known_ids:
                key = normalize_text(name)
            elif len(matching_paths) == 1:
                key = ids_by_path[matching_paths[0]]
            else:  # A path that fits no file must not match a file of that name in another directory.
                key = normalize_text(name) if paths_by_name[get_name_key(name)].paths else get_name_key(name)
            if splits_by_id.setdefault(key, split) != split:
                raise InputError(f'"{name}" is in another split in an earlier row. Keep one.')
    return ids.map(_migrate_numbered_ids(splits_by_id, examples, path)).fillna("").astype(str)


def _migrate_numbered_ids(splits_by_id: Mapping[str, str], examples: pd.DataFrame, split_file: Path) -> dict[str, str]:
    """Returns `splits_by_id` with the current, normalized id in place of each numbered id of format 1.

    Format 1 named P01/derm/1.jpg and P02/derm/1.jpg `derm_1` and `derm_1_2`, in the order in which they were listed.
    Raises `InputError` if an id may have moved to an image in another split.
    """
    ids_by_path = dict(zip(map(Path, examples.get("path", ())), examples["image"].map(normalize_text), strict=False))
    stem_counts, current_ids = Counter(normalize_text(path.stem) for path in ids_by_path), set(ids_by_path.values())
    paths_by_base_id = defaultdict(list)
    for path in sorted(ids_by_path, key=lambda path: (path.parent.parts, path.name)):
        is_stem_shared = stem_counts[normalize_text(path.stem)] > 1
        paths_by_base_id[normalize_text(f"{path.parent.name}_{path.stem}" if is_stem_shared else path.stem)].append(
            path
        )
    numbered_ids = defaultdict(list)
    for saved_id in splits_by_id:
        if (match := re.fullmatch(r"(.+)_[1-9]\d*", saved_id)) and saved_id not in paths_by_base_id:
            numbered_ids[match[1]].append(saved_id)

    migrated = dict(splits_by_id)
    for base_id, paths in paths_by_base_id.items():
        stale_ids = [saved_id for saved_id in numbered_ids[base_id] if saved_id not in current_ids]
        # A stem without a parent name was never numbered.
        if base_id not in splits_by_id or not (
            len(paths) > 1 or (stale_ids and base_id != normalize_text(paths[0].stem))
        ):
            continue
        expected_ids = [base_id, *(f"{base_id}_{suffix}" for suffix in range(2, len(paths) + 1))]
        saved_ids = {base_id, *stale_ids}
        is_one_split = len({splits_by_id[saved_id] for saved_id in saved_ids}) == 1 and saved_ids >= set(expected_ids)
        if not (is_one_split or (examples.attrs.get(IS_IN_PATH_ORDER) and saved_ids == set(expected_ids))):
            names = format_truncated_list(sorted(saved_ids))
            raise InputError(
                f"{split_file}: the ids {names} depend on the order of the images, which may have "
                f"changed. Replace each with its image's path, such as {Path(*paths[0].parts[-3:]).as_posix()}."
            )
        migrated |= {
            ids_by_path[path]: splits_by_id[saved_id] for path, saved_id in zip(paths, expected_ids, strict=True)
        }
    return migrated

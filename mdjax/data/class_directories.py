"""Reads labels from directory names such as melanoma/ and benign/, and compares them with those of a table."""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from os.path import commonpath
from pathlib import Path

from mdjax.data import labels, mentions
from mdjax.data.file_discovery import normalize_text
from mdjax.data.labels import CustomLabels, Label
from mdjax.data.predefined_splits import parse_split_name
from mdjax.data.problems import Problem, collect_errors, format_truncated_list
from mdjax.errors import InputError

# Kaggle's "2. Melanoma 15.75k" has a class index and an image count. A single trailing digit may be a flag.
_DECORATED_NAME = re.compile(r"(?:\d+[-._) ]+)?(.+?)(?:(?<=.{5})[-_ ]+\(?(?:\d[\d,]+|[\d.]+k)\)?)?", re.IGNORECASE)
_CONTAINER_NAME = re.compile(r"(jpeg|dermoscop[a-z]+)?[-_ ]?(images?|imgs?|photos?|pictures?)?|jpg|png|dicom|data|derm")
# Subdirectory names that state a class that `labels` cannot parse.
_UNCERTAIN_NAME = re.compile(
    r"suspic|suspect|unsure|uncertain|unclear|unknown|unlabel|doubt|possibl|probabl|(high|low).?risk"
)
_NON_MELANOMA_NAME = re.compile(
    r"(?<![a-z])(no[nt]|r/o)(?![a-z])|harmless|benign|healthy|normal|control|negative|exclud|ruled|mimic"
    r"|na?ev(us|i)|keratos|(?<!melan)oma(?![a-z])"
)
# In a report, these words may describe a melanoma. As a directory name, they are a kind of nevus.
_NEVUS_SUBTYPE = re.compile(r"atypical|compound|junctional|intradermal|congenital")


def read_directory_labels(
    directories: Collection[Path], root: Path, custom_labels: CustomLabels, problems: list[Problem]
) -> dict[Path, tuple[Label, list[str]]]:
    """Returns the label of each of `directories` with the names that gave it, or nothing if none is named like a class.

    An outer class directory labels subdirectories such as melanoma/patient_1/ only if the data set has another class
    to contrast it with. Otherwise it may just be the name of the data set.
    """
    names_by_directory = _get_distinguishing_names(directories, root, custom_labels)
    class_words = {
        directory: [word for name in names if (word := _parse_class_name(name, custom_labels))]
        for directory, names in names_by_directory.items()
    }
    outer_classes = {
        labels.parse_diagnosis(words[0]) or normalize_text(words[0]) for words in class_words.values() if words
    }
    labels_by_directory, unlabeled_directories = {}, []
    for directory, words in class_words.items() if outer_classes else ():
        if not words:
            unlabeled_directories.append(directory)
            continue
        with collect_errors(problems, str(directory)):
            label = labels.parse_label(words[::-1], custom_labels)
            outer_names, inner_names = _get_subdirectory_names(names_by_directory[directory], custom_labels)
            resolved_label = labels.resolve_custom_label(label, custom_labels)
            has_conflict = resolved_label and any(
                _names_other_class(name, resolved_label) for name in (*outer_names, *inner_names)
            )
            if not has_conflict and all(
                _inherits_label(name, label, has_other_class=len(outer_classes) > 1) for name in inner_names
            ):
                labels_by_directory[directory] = label, words
            else:
                unlabeled_directories.append(directory)
    if unlabeled_directories:
        names = format_truncated_list((directory.relative_to(root) for directory in unlabeled_directories), 10)
        message = (
            f"{root}: {names}: holds images but is not named after a class, such as melanoma or benign. "
            "Rename each such directory, move its images into a class directory, or add a label table."
        )
        problems.append(Problem("error", message, unlabeled_directories))
    return labels_by_directory


def find_directory_conflicts(labels_by_image: Mapping[Path, Label], root: Path) -> list[Path]:
    """Returns the images whose label contradicts the class directory that holds them."""
    directories = [path for path in {image.parent for image in labels_by_image} if path.is_relative_to(root)]
    classes = {}
    for directory, names in _get_distinguishing_names(directories, root, {}).items():
        # Beside a table, 0/ and 1/ are as likely to be class indices or patients as flags.
        words = [word for name in names if (word := _parse_class_name(name, {})) and labels.parse_flag(word) is None]
        with suppress(InputError):
            classes[directory] = labels.parse_label(words[-1:], {"malignant": True})
    images = [image for image in labels_by_image if image.parent in classes] if classes else []
    # One class may be the name of the data set, and a few directories such as MM/ may be patients' initials.
    if len(set(classes.values())) < 2 or len(images) <= len(labels_by_image) / 2:
        return []
    return [image for image in images if _labels_conflict(classes[image.parent], labels_by_image[image])]


def _labels_conflict(directory_label: Label, label: Label) -> bool:
    if directory_label.diagnosis == "malignant":
        return label.malignant is False
    if label.diagnosis in ("", *labels.DIAGNOSES):
        return directory_label.melanoma != label.melanoma
    # For a custom label, `melanoma` means positive, so only its text is comparable.
    is_benign = labels.parse_malignancy(label.diagnosis) is False
    parsed_label = labels.OTHER_BENIGN if is_benign else labels.parse_diagnosis(label.diagnosis)
    return parsed_label is not None and directory_label.melanoma != parsed_label.melanoma


def _get_distinguishing_names(
    directories: Collection[Path], root: Path, custom_labels: CustomLabels
) -> dict[Path, tuple[str, ...]]:
    """Returns the names on the path to each directory, without the shared ones if class names follow below them."""
    names = {directory: directory.parts[len(root.parts) :] for directory in directories}
    shared_count = len(Path(commonpath(directories)).parts) - len(root.parts) if directories else 0
    if any(_parse_class_name(name, custom_labels) for path in names.values() for name in path[shared_count:]):
        return {directory: path[shared_count:] for directory, path in names.items()}
    return names


def _parse_class_name(name: str, custom_labels: CustomLabels) -> str:
    """Returns the label text in a directory name, or ""."""
    if name.casefold() in ("n", "y"):  # They may be part of an alphabet.
        return ""
    if labels.is_label(name, custom_labels):
        return name
    word = match[1] if (match := _DECORATED_NAME.fullmatch(name)) else ""
    return word if labels.is_label(word, custom_labels) and labels.parse_flag(word) is None else ""


def _get_subdirectory_names(names: tuple[str, ...], custom_labels: CustomLabels) -> tuple[list[str], list[str]]:
    """Returns the other names between the class directories in `names`, and the names below the innermost one."""
    indices = [index for index, name in enumerate(names) if _parse_class_name(name, custom_labels)]
    between = [names[index] for index in range(indices[0], indices[-1]) if index not in indices]
    return between, list(names[indices[-1] + 1 :])


def _names_other_class(name: str, label: Label) -> bool:
    """Returns whether any word of the directory name `name` conflicts with `label`."""
    if label.melanoma:
        if _NEVUS_SUBTYPE.search(normalize_text(name)):
            return True
        patterns = [mentions.OTHER_CANCER, mentions.BENIGN, mentions.OTHER_DIAGNOSIS]
    elif label.malignant:
        patterns = [mentions.MELANOMA, mentions.BENIGN]
    elif label.malignant is None and mentions.find_mentions(mentions.OTHER_CANCER, name):
        patterns = [mentions.MELANOMA]
    else:
        patterns = [mentions.MELANOMA, mentions.OTHER_CANCER, mentions.MALIGNANCY]
    return any(mentions.find_mentions(pattern, name) for pattern in patterns)


def _inherits_label(name: str, label: Label, *, has_other_class: bool) -> bool:
    """Returns whether a subdirectory called `name` takes the `label` of the class directory above it."""
    name = normalize_text(name)
    if _CONTAINER_NAME.fullmatch(name) or parse_split_name(name):
        return True
    contradicts = _NON_MELANOMA_NAME.search(name) if label.melanoma else "melanom" in name
    return has_other_class and not (contradicts or _UNCERTAIN_NAME.search(name) or labels.MINUS_SIGN.search(name))

"""`mdjax explain`: attribution maps for images, each with a figure and an HTML report."""

import logging
import time
from collections.abc import Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from mdjax.commands.inputs import (
    ImageInput,
    Images,
    ImageSource,
    Masks,
    ModelSource,
    Patients,
    create_mask_reader,
    log_command_start,
    open_model,
    require_file_name_ids,
    resolve_image,
    resolve_images,
    resolve_patients,
)
from mdjax.data.images import Mask
from mdjax.errors import InputError
from mdjax.model.attribution import ImageExplainer
from mdjax.model.cases import Case, CaseOptions, compute_case, get_target_maps, resolve_case_options
from mdjax.model.evidence_maps import PAPER_WINDOW
from mdjax.model.neighbors import DEFAULT_NEIGHBOR_COUNT, NeighborSearch, Reference, find_neighbors
from mdjax.model.reference import read_reference
from mdjax.model.trained_model import Model
from mdjax.networks.patient import UNKNOWN_PATIENT, Patient
from mdjax.report.case_files import (
    ONE_SAMPLE_NOTE,
    UNRELIABLE_NOTE,
    describe_case,
    get_main_view,
    list_case_files,
    write_case,
)
from mdjax.system.files import write_csv
from mdjax.system.outputs import check_output_directory, write_output, write_outputs

logger = logging.getLogger(__name__)

INDEX_FILE = "cases.csv"


def explain_photo(
    image: ImageSource,
    model: ModelSource = None,
    output: str | Path | None = None,
    *,
    window: int = PAPER_WINDOW,
    stride: int | None = None,
    samples: int | None = None,
    exact: bool = False,
    views: Sequence[str] | None = None,
    region: str | Mask | None = None,
    target: str | None = None,
    classifier: str | None = None,
    method: str | Sequence[str] | None = None,
    mask: str | Path | Mask | None = None,
    patients: Patients | Patient | None = None,
    seconds: float | None = None,
    seed: int = 0,
    reference: str | Path | None = None,
    columns: Mapping[str, str] | None = None,
    neighbors: int = DEFAULT_NEIGHBOR_COUNT,
) -> dict[str, np.ndarray]:
    """Maps the evidence for one image's score. The options from `window` to `seed` are those of `mdjax explain`.

    The default method is weight of evidence, by the packed estimator unless `exact`. With `seconds`, the settings that
    are None depend on the machine's speed. Of several methods, the first gives the arrays and the page shows all.

    Args:
        image: A file, or an RGB uint8 array [height, width, 3].
        model: A model directory, a `Model`, or None for the starter model.
        output: A directory for the arrays, a figure, `evidence.json` and `report.html`.
        mask: Replaces the segmenter's: a file, a directory of masks, or a bool array [height, width].
        patients: A `Patient`, or as for `predict`.
        reference: A labeled data set, whose most similar lesions go in the page and in `evidence.json`. It needs
            `output`; without one, `explain_photos` returns them. `seconds` does not cover embedding it.
        columns: The column names of `reference` by role, as in {"label": "Befund"}.
        neighbors: The number of similar lesions.

    Returns:
        A signed float32 map [size, size] by view name, and for weight of evidence their sum as "photo", which has the
        image's aspect ratio. Positive values are evidence for `target`.
    """
    start_time, image_input = time.perf_counter(), resolve_image(image)
    options = CaseOptions(window, stride, samples, exact, views, region, target, classifier, method, seconds, seed)
    _check_reference_options(reference, columns, neighbors)
    if reference is not None and output is None:
        raise InputError("reference needs output. To get the similar lesions in a table, call explain_photos.")
    pixels, model = image_input.read(), open_model(model)
    if output is not None:
        input_paths = [image_input.path, mask, patients]
        check_output_directory(Path(output), "explain", list_case_files(model.card), input_paths=input_paths)
    is_directory = isinstance(mask, str | Path) and Path(mask).is_dir()
    masks = mask if mask is None or is_directory else {image_input.id: mask}
    patients = {image_input.id: patients} if isinstance(patients, Patient) else patients
    patient = resolve_patients(patients, [image_input], model).get(image_input.id, UNKNOWN_PATIENT)
    log_command_start("Explaining", model.card.config.notice)
    try:
        lesion = model.prepare(pixels, create_mask_reader(masks, [image_input])(image_input), patient)
    except InputError as error:
        raise InputError(image_input.format_error(error)) from error
    explainer, search = ImageExplainer(model, pixels, lesion, classifier), None
    if reference is not None:  # It comes first, as the maps would be lost if it failed.
        resolve_case_options(explainer, options)
        search_start_time = time.perf_counter()
        embedded_reference = read_reference(reference, model, columns=columns, classifier=classifier)
        search = _search_reference(embedded_reference, explainer, image_input, neighbors)
        start_time += time.perf_counter() - search_start_time
    case = compute_case(explainer, options, start_time)
    _report_case(None if output is None else Path(output), image_input.id, case, search)
    return get_target_maps(case)


def explain_photos(
    images: Images,
    model: ModelSource = None,
    output: str | Path | None = None,
    *,
    masks: Masks | None = None,
    patients: Patients | None = None,
    reference: str | Path | None = None,
    columns: Mapping[str, str] | None = None,
    neighbors: int = DEFAULT_NEIGHBOR_COUNT,
    **options: Any,
) -> pd.DataFrame:
    """Explains each image. One that fails stops no other; if all fail, this raises `InputError`.

    Args:
        images: As for `predict`, as are `model`, `masks` and `patients`.
        output: A directory for `cases.csv`, and for a subdirectory with the files of `explain_photo` for each id.
        reference: As for `explain_photo`, as are `columns`, `neighbors` and `options`. It is embedded once.

    Returns:
        A row for each image, as in `cases.csv`: `image` (its id), `melanoma_probability`, `decision`, the main map's
        `share_outside_lesion` and checks, `path` and `error`. `reference` adds `neighbor_1` (an id),
        `neighbor_1_label`, `neighbor_1_similarity` and so on. Without `output`, `maps` holds what `explain_photo`
        returns; with it, no map stays in memory.
    """
    case_options, inputs, model = CaseOptions(**options), resolve_images(images), open_model(model)
    _check_reference_options(reference, columns, neighbors)
    directory = None if output is None else Path(output)
    if directory is not None:
        inputs = _check_case_directories(directory, images, inputs, model, patients)
    read_mask, patient_by_id = create_mask_reader(masks, inputs), resolve_patients(patients, inputs, model)
    log_command_start("Explaining", model.card.config.notice)
    read_reference_once = cache(
        partial(read_reference, model=model, columns=columns, classifier=case_options.classifier)
    )

    def explain_image(image: ImageInput) -> dict[str, Any]:
        start_time, path = time.perf_counter(), str(image.path or "")
        try:
            pixels = image.read()
            lesion = model.prepare(pixels, read_mask(image), patient_by_id.get(image.id, UNKNOWN_PATIENT))
        except InputError as error:
            return _create_error_row(image, error)
        explainer, search = ImageExplainer(model, pixels, lesion, case_options.classifier), None
        resolve_case_options(explainer, case_options)  # An invalid option ends the call before any slow step.
        if reference is not None:
            search_start_time = time.perf_counter()
            search = _search_reference(read_reference_once(reference), explainer, image, neighbors)
            start_time += time.perf_counter() - search_start_time
        try:
            case = compute_case(explainer, case_options, start_time)
        except InputError as error:
            return _create_error_row(image, error)
        metadata = _report_case(directory and directory / image.id, image.id, case, search)
        row = _create_row(metadata, get_main_view(case.methods[0])) | {"path": path, "error": ""}
        return row if directory else row | {"maps": get_target_maps(case)}

    rows = []
    for index, image in enumerate(inputs):
        logger.info(f"Image {index + 1:,} of {len(inputs):,}: {image.id}.")
        rows.append(explain_image(image))
    if all(row["error"] for row in rows):
        raise InputError(rows[0]["error"])
    longest_row = max(rows, key=len)
    table = pd.DataFrame(rows, columns=list(longest_row))
    if directory is not None:
        with write_output(directory / INDEX_FILE, "explain") as temporary_path:
            write_csv(temporary_path, table)
    return table


def _check_reference_options(reference: str | Path | None, columns: Mapping[str, str] | None, count: int) -> None:
    if count < 1:
        raise InputError(f"neighbors must be at least 1; got {count}.")
    if columns and reference is None:
        raise InputError("columns names the columns of the reference, but no reference was passed.")


def _check_case_directories(
    output: Path, images: Images, inputs: list[ImageInput], model: Model, patients: Patients | None
) -> list[ImageInput]:
    """Runs the output guard, and returns `inputs` without the figures of an earlier call."""

    def is_figure(path: Path | None) -> bool:
        return path is not None and path.name == "evidence.png" and output.resolve() == path.resolve().parents[1]

    if not isinstance(images, Mapping) and any(is_figure(image.path) for image in inputs):
        # The ids are assigned again, as they depend on the other file names.
        inputs = resolve_images([image.content for image in inputs if not is_figure(image.path)])
    require_file_name_ids(inputs)
    if any(image.id.lower() == INDEX_FILE for image in inputs):
        raise InputError(f"No image may have the id {INDEX_FILE}, which names the table. Rename it.")
    check_output_directory(output, "explain", [INDEX_FILE], input_paths=[patients])
    for image in inputs:
        check_output_directory(output / image.id, "explain", list_case_files(model.card))
    return inputs


def _search_reference(reference: Reference, explainer: ImageExplainer, image: ImageInput, count: int) -> NeighborSearch:
    (embedding,) = explainer.model.embed_lesions([explainer.lesion], explainer.classifier)
    return find_neighbors(reference, embedding, explainer.image, image.path, count)


def _report_case(output: Path | None, name: str, case: Case, search: NeighborSearch | None) -> dict[str, Any]:
    """Writes the files if `output` is set, warns of each unreliable map, and returns what `evidence.json` holds."""
    (prediction,) = case.explainer.model.predict_lesions([case.explainer.lesion])
    metadata = describe_case(name, case, prediction, search)
    if output is not None:
        stale_names = [path.name for path in output.glob("evidence_*.npy")]
        with write_outputs(output, "explain", stale_names=stale_names) as temporary_directory:
            write_case(temporary_directory, metadata, case, prediction, search)
    for view, agreement in metadata["agreement"].items():
        if not agreement["reliable"]:
            logger.warning(f"{name}, {view}: {ONE_SAMPLE_NOTE if agreement['reliable'] is None else UNRELIABLE_NOTE}")
    return metadata


def _create_error_row(image: ImageInput, error: InputError) -> dict[str, Any]:
    return {"image": image.id, "path": str(image.path or ""), "error": image.format_error(error)}


def _create_row(metadata: Mapping[str, Any], view: str) -> dict[str, Any]:
    row = {name: metadata[name] for name in ("image", "melanoma_probability", "decision")}
    row["share_outside_lesion"] = metadata["share_outside_lesion"].get(view)
    agreement = metadata["agreement"].get(view, {})
    row |= {name if name == "reliable" else f"{name}_agreement": value for name, value in agreement.items()}
    for rank, neighbor in enumerate(metadata.get("neighbors", ()), 1):
        row[f"neighbor_{rank}"] = neighbor["image"]
        row |= {f"neighbor_{rank}_{name}": neighbor[name] for name in ("label", "similarity")}
    return row

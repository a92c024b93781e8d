"""`mdjax predict`: a row for each image."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from mdjax.commands.case_commands import describe_model, format_case_command
from mdjax.commands.inputs import (
    ImageInput,
    Images,
    Masks,
    ModelSource,
    Patients,
    create_mask_reader,
    log_command_start,
    open_model,
    resolve_images,
    resolve_masks,
    resolve_patients,
)
from mdjax.commands.lesion_reader import LesionReader
from mdjax.evaluation.challenges import isic_submission, require_format
from mdjax.evaluation.ood_detection import REJECTION_REASONS
from mdjax.model.preprocessing import Lesion
from mdjax.networks.patient import UNKNOWN_PATIENT
from mdjax.report.rendering import trace_outline
from mdjax.report.worklist import Photo, write_worklist
from mdjax.system.files import require_file_path, write_csv
from mdjax.system.outputs import check_output_path, write_output


def predict(
    images: Images,
    model: ModelSource = None,
    output: str | Path | None = None,
    *,
    masks: Masks | None = None,
    patients: Patients | None = None,
    batch_size: int | None = None,
    format: str | None = None,
    report: str | Path | None = None,
) -> pd.DataFrame:
    """Scores each image. An unreadable file stops no other; if all are unreadable, this raises `InputError`.

    Args:
        images: Files and directories; or RGB uint8 arrays [height, width, 3] as one array, a batch or a list, whose
            ids are their indices; or a mapping from id to array or file.
        model: A model directory, a `Model`, or None for the starter model.
        output: A CSV file to write.
        masks: Replace the segmenter's: a directory, a mapping by id as from `segment`, or a bool array
            [height, width] for each array in `images`.
        patients: A table of image, age, sex and site, or a mapping from id to `Patient`.
        batch_size: The number of images that a classifier takes at once.
        format: With one such as "isic2019", `output` is that challenge's submission.
        report: An HTML file to write the worklist to.

    Returns:
        A row for each image: `image` (its id), `melanoma_probability`, `decision`, the indications, `flags`, `reason`,
        any class probabilities, `path` and `error`. An image with an `error` is `cannot_assess`.
    """
    for target, suffix in ((output, ".csv"), (report, ".html")):
        if target is not None:
            require_file_path(Path(target), suffix=suffix)
            check_output_path(Path(target), "predict", input_paths=[patients])
    if format is not None:
        require_format(format)
    inputs = resolve_images(images)
    model_source, model = model, open_model(model).for_photos(len(inputs))
    if not isinstance(masks, str | Path | None):
        masks = resolve_masks(masks, inputs)  # It is needed twice, and may be an iterator.
    reader = LesionReader(inputs, create_mask_reader(masks, inputs))
    patient_by_id = resolve_patients(patients, inputs, model)
    log_command_start("Predicting", model.card.config.notice)
    outlines: dict[ImageInput, str] = {}

    def add_patient(image: ImageInput, lesion: Lesion) -> Lesion:
        if report is not None and lesion.has_mask:
            outlines[image] = trace_outline(np.asarray(lesion.frame.coverage))
        return replace(lesion, patient=patient_by_id.get(image.id, UNKNOWN_PATIENT))

    lesions = reader.iterate_lesions(model.preprocessor, "Predicting", add_patient)
    with model.precompile_classifiers(len(inputs), batch_size):
        predictions = iter(model.predict_lesions(lesions, batch_size))
    unreadable_row = {"decision": "cannot_assess", "flags": "unreadable", "reason": REJECTION_REASONS["unreadable"]}
    rows = [unreadable_row if image in reader.errors else next(predictions).as_row() for image in inputs]
    table = pd.DataFrame(rows, columns=list(max(rows, key=len)))
    text_columns = reader.get_text_columns()
    table.insert(0, "image", text_columns.pop("image"))
    table = table.assign(**text_columns)
    if output is not None:
        output_table = table if format is None else isic_submission(table, format, threshold=model.card.threshold)
        with write_output(Path(output), "predict") as temporary_path:
            write_csv(temporary_path, output_table)
    if report is not None:
        mask_by_id, photos = resolve_masks(masks, inputs), []
        for image in inputs:
            patient = patient_by_id.get(image.id)
            # A table finds the row again only by a file's name.
            is_in_table = patient and image.path and isinstance(patients, str | Path)
            options = {"mask": mask_by_id.get(image.id), "patients": patients if is_in_table else patient}
            command = format_case_command(image, model_source, Path(report).parent / "cases", **options)
            photos.append(Photo(image.open, outlines.get(image, ""), command))
        with write_output(Path(report), "predict") as temporary_path:
            write_worklist(temporary_path, model.card, table, photos, model_name=describe_model(model_source))
    return table

"""`mdjax embed`: a feature vector for each image."""

from pathlib import Path

import numpy as np
import pandas as pd

from mdjax.commands.inputs import (
    Images,
    Masks,
    ModelSource,
    create_mask_reader,
    log_command_start,
    open_model,
    resolve_images,
)
from mdjax.commands.lesion_reader import LesionReader
from mdjax.errors import InputError
from mdjax.system.files import write_csv
from mdjax.system.outputs import check_output_path, write_output

OUTPUT_SUFFIXES = (".npz", ".csv")


def embed(
    images: Images,
    model: ModelSource = None,
    output: str | Path | None = None,
    *,
    masks: Masks | None = None,
    classifier: str | None = None,
    batch_size: int | None = None,
) -> pd.DataFrame:
    """Embeds each image. An unreadable file stops no other; if all are unreadable, this raises `InputError`.

    Args:
        images: As for `predict`.
        model: A model directory, a `Model`, or None for the starter model.
        output: A .csv file for the table, or a .npz file for the arrays `embeddings`, float32 [images, features],
            and `image`, `path` and `error`, which are text.
        masks: As for `predict`.
        classifier: As for `Model.compute_embeddings`.
        batch_size: The number of images that a classifier takes at once.

    Returns:
        A row for each image: `image` (its id), `path`, `error`, and its row of `Model.compute_embeddings` under
        `feature_0`, `feature_1` and so on. An image with an `error` has NaN features.
    """
    if output is not None:
        if (output := Path(output)).is_dir() or output.suffix.lower() not in OUTPUT_SUFFIXES:
            raise InputError(f"{output}: the output must be a {' or '.join(OUTPUT_SUFFIXES)} file.")
        check_output_path(output, "embed")
    inputs = resolve_images(images)
    model, reader = open_model(model).for_photos(len(inputs)), LesionReader(inputs, create_mask_reader(masks, inputs))
    log_command_start("Embedding")
    rows = list(model.embed_lesions(reader.iterate_lesions(model.preprocessor, "Embedding"), classifier, batch_size))
    embeddings = np.full((len(inputs), len(rows[0])), np.nan, np.float32)
    embeddings[[image not in reader.errors for image in inputs]] = rows
    text_columns = reader.get_text_columns()
    table = pd.DataFrame(text_columns).join(pd.DataFrame(embeddings, copy=False).add_prefix("feature_"))
    if output is not None:
        with write_output(output, "embed") as temporary_path:
            if output.suffix.lower() == ".csv":
                write_csv(temporary_path, table)
            else:
                with temporary_path.open("wb") as file:  # Given a path, NumPy would append ".npz" to ".NPZ".
                    np.savez(file, allow_pickle=False, embeddings=embeddings, **text_columns)
    return table

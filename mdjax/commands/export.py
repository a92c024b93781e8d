"""`mdjax export`: a model that runs without mdjax."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from mdjax.commands.inputs import Images, ModelSource, log_command_start, open_model, resolve_images
from mdjax.errors import InputError
from mdjax.exporting import saved_model, stablehlo, timm_directory
from mdjax.exporting.description import DESCRIPTION_FILE, describe_program, describe_terms
from mdjax.exporting.program import Program, ProgramFunction, check_exportable, create_program
from mdjax.exporting.verification import Probe, create_synthetic_probes, predict_probes, verify_probe
from mdjax.system.console import track_progress
from mdjax.system.files import write_json
from mdjax.system.outputs import check_output_directory, is_replaceable, write_outputs


class _ProgramFormat(NamedTuple):
    file_names: tuple[str, ...]
    write: Callable[[Path, Program], None]
    load: Callable[[Path], ProgramFunction]


_PROGRAM_FORMATS = {
    "saved_model": _ProgramFormat(saved_model.FILE_NAMES, saved_model.write_saved_model, saved_model.load_saved_model),
    "stablehlo": _ProgramFormat(stablehlo.FILE_NAMES, stablehlo.write_stablehlo, stablehlo.load_stablehlo),
}
_ALL_FILE_NAMES = (*saved_model.FILE_NAMES, *stablehlo.FILE_NAMES, *timm_directory.FILE_NAMES, DESCRIPTION_FILE)


def export(
    model: ModelSource, output: str | Path, *, format: str, images: Images | None = None, classifier: str | None = None
) -> pd.DataFrame:
    """Writes `model` as one program, from a uint8 image [height, width, 3] of any size to the decision of `predict`.

    The written files are loaded and compared with `predict`. If they disagree, this raises `InputError` and writes
    nothing. `export.json` describes the inputs and outputs, and has the guarantee and the licence.

    The format "timm" instead writes tuned backbones, without heads, for `timm.create_model("local-dir:DIRECTORY")`.

    Args:
        model: A model directory, a `Model`, or None for the starter model. One whose views need a mask must have a
            segmenter. One that uses patient details gets a second input, `patient_features`.
        output: The output directory. An export in it is replaced, or is an error if it has another format.
        format: "saved_model" for TensorFlow, "stablehlo" for `jax.export.deserialize`, or "timm".
        images: More images to compare on, as for `predict`. Each new size takes a compilation.
        classifier: For "timm", the one to write to `output`, even if frozen. By default each tuned one goes to
            `output`/NAME.

    Returns:
        A row for each compared image: `image`, `height`, `width`, the export's `decision` and `melanoma_probability`,
        and the largest `difference` from the probabilities of `predict`, which is NaN if no lesion was found.
        For "timm", a row for each backbone: `classifier`, `view`, `architecture` and `directory`.
    """
    if format == "timm":
        if images is not None:
            raise InputError("images would go unused, as the format timm has no decision to compare with predict.")
        return _export_backbones(model, Path(output), classifier)
    if format not in _PROGRAM_FORMATS:
        raise InputError(f'format must be {", ".join(_PROGRAM_FORMATS)} or timm; got "{format}".')
    if classifier is not None:
        raise InputError(f"classifier applies only to the format timm, as {format} holds the whole model.")
    return _export_program(model, Path(output), format, images)


def _export_program(source: ModelSource, output: Path, format_name: str, images: Images | None) -> pd.DataFrame:
    if format_name == "saved_model":
        saved_model.require_tensorflow()
    program_format = _PROGRAM_FORMATS[format_name]
    _check_output(output, [DESCRIPTION_FILE, *program_format.file_names])
    probes = [] if images is None else [Probe(str(image), image.read) for image in resolve_images(images)]
    probes += create_synthetic_probes()
    check_exportable(model := open_model(source))
    log_command_start("Exporting", model.card.config.notice)
    # An unreadable image fails here, before the slow steps.
    predictions = predict_probes(model, probes)
    program = create_program(model)
    with write_outputs(output, "export") as directory:
        program_format.write(directory, program)
        write_json(directory / DESCRIPTION_FILE, {"export_format": format_name} | describe_program(model.card, program))
        run = program_format.load(directory)
        rows = [
            verify_probe(run, probe, prediction, uses_patient=model.card.config.fusion.patient)
            for probe, prediction in track_progress(zip(probes, predictions, strict=True), "Verifying", len(probes))
        ]
    return pd.DataFrame(rows)


def _export_backbones(source: ModelSource, output: Path, classifier: str | None) -> pd.DataFrame:
    model, rows = open_model(source), []
    classifiers = timm_directory.select_exported_classifiers(model.pipeline, classifier)
    subdirectories = [Path(settings.name if classifier is None else "") for settings in classifiers]
    file_names = (*timm_directory.FILE_NAMES, DESCRIPTION_FILE)
    _check_output(output, [(path / name).as_posix() for path in subdirectories for name in file_names])
    with write_outputs(output, "export") as directory:
        for settings, subdirectory in zip(classifiers, subdirectories, strict=True):
            architecture = timm_directory.write_timm_directory(directory / subdirectory, model, settings)
            fields = {"classifier": settings.name, "view": settings.view, "architecture": architecture}
            description = {"export_format": "timm"} | fields | describe_terms(model.card)
            write_json(directory / subdirectory / DESCRIPTION_FILE, description)
            rows.append(fields | {"directory": str(output / subdirectory)})
    return pd.DataFrame(rows)


def _check_output(output: Path, file_names: Sequence[str]) -> None:
    """Runs the output guard, and protects an export in another format, which would lose its description."""
    check_output_directory(output, "export", file_names)
    for name in _ALL_FILE_NAMES if DESCRIPTION_FILE in file_names else ():
        if name not in file_names and (output / name).exists() and is_replaceable(output, name, "export"):
            raise InputError(f"{output}: holds an export in another format ({name}). Pass another output directory.")

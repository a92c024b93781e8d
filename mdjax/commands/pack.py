"""`mdjax pack`: a copy of a model that is small enough to distribute."""

from dataclasses import replace
from pathlib import Path

from mdjax.commands.inputs import ModelSource, open_model
from mdjax.system.outputs import check_output_directory, write_outputs


def pack(model: ModelSource, output: str | Path, *, licence: str | None = None) -> None:
    """Saves `model` without the weights that are on the Hugging Face hub. `load` fetches and verifies those.

    `licence` is appended to the model's terms. Its pages show them, as do those of every model fine-tuned from it.
    """
    output = Path(output)
    # Every entry counts, as a model's directory is distributed whole.
    check_output_directory(output, "pack", [path.name for path in output.glob("[!.]*")])
    model = open_model(model)
    terms = " ".join(dict.fromkeys([model.card.licence, licence or ""])).strip()
    card = model.card.model_copy(update={"licence": terms})
    with write_outputs(output, "pack") as directory:
        replace(model, card=card).save(directory, packed=True)

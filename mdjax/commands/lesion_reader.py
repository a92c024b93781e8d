"""Preprocesses a command's images. It records an error for each unreadable image, and continues."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from mdjax.commands.inputs import ImageInput
from mdjax.data.images import Mask
from mdjax.errors import InputError
from mdjax.model.preprocessing import Lesion, Preprocessor
from mdjax.system.console import track_progress


@dataclass(frozen=True)
class LesionReader:
    inputs: Sequence[ImageInput]
    read_mask: Callable[[ImageInput], Mask | None]
    errors: dict[ImageInput, str] = field(default_factory=dict)
    """The message for each image that `iterate_lesions` has skipped."""

    def iterate_lesions(
        self,
        preprocessor: Preprocessor,
        description: str,
        finish: Callable[[ImageInput, Lesion], Lesion] = lambda _, lesion: lesion,
    ) -> Iterator[Lesion]:
        """Yields `finish(image, lesion)` for each readable image, and raises `InputError` if there is none."""

        def record_error(image: ImageInput, error: InputError) -> None:
            self.errors[image] = image.format_error(error)

        outcomes = preprocessor.iterate_lesions(
            self.inputs, lambda image: (image.open(), self.read_mask(image)), finish, record_error
        )
        yield from filter(None, track_progress(outcomes, description, len(self.inputs)))
        if len(self.errors) == len(self.inputs):
            raise InputError(self.errors[self.inputs[0]])

    def get_text_columns(self) -> dict[str, list[str]]:
        """Returns the id, the path and the error of each image."""
        return {
            "image": [image.id for image in self.inputs],
            "path": [str(image.path or "") for image in self.inputs],
            "error": [self.errors.get(image, "") for image in self.inputs],
        }

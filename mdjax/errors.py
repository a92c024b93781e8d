"""The exception for invalid user input."""


class InputError(ValueError):
    """A path, image, table or setting that mdjax cannot use. The message is one line that names it."""

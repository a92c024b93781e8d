"""Self-contained HTML pages with embedded images. Every value is escaped."""

import gzip
import json
import re
from base64 import b64encode
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined

from mdjax import __version__
from mdjax.model.metadata import ModelMetadata
from mdjax.system.files import write_file_atomically


class Panel(NamedTuple):
    caption: str
    image: bytes


class Miss(NamedTuple):
    """A melanoma that the model did not refer."""

    name: str
    image: bytes
    probability: float
    indications: dict[str, float]


def _encode_data_url(image: bytes) -> str:
    image_format = "png" if image.startswith(b"\x89PNG") else "jpeg"
    return f"data:image/{image_format};base64,{b64encode(image).decode()}"


def _format_number(value: float | None) -> str:
    return "n/a" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:.3f}"


def _format_interval(bounds: list[float] | None) -> str:
    return "" if bounds is None else "({:.3f} to {:.3f})".format(*bounds)


def format_probability(probability: float) -> str:
    """Returns a percentage that never rounds to 0% or 100%, so that a low threshold stays legible.

    >>> [format_probability(probability) for probability in (0.99996, 0.231, 0.00042, 1e-9)]
    ['over 99.9%', '23.1%', '0.042%', 'under 0.001%']
    """
    if probability >= 0.9995:
        return "over 99.9%"
    if probability < 1e-5:
        return "under 0.001%"
    return f"{probability:.1%}" if probability >= 0.00995 else f"{100 * probability:.2g}%"


def _format_guarantee(metadata: ModelMetadata) -> str:
    """Returns `metadata.promise` with its thresholds as percentages, like the scores beside it."""
    return re.sub(
        r"(?<=probability of )[\d.e-]+(?= or more)", lambda match: format_probability(float(match[0])), metadata.promise
    )


def _compress_json(value: Any) -> str:
    return b64encode(gzip.compress(json.dumps(value).encode(), 6, mtime=0)).decode()


_environment = Environment(
    loader=PackageLoader(__package__), autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
)
_environment.filters |= {
    "data_url": _encode_data_url,
    "number": _format_number,
    "interval": _format_interval,
    "percent": "{:.1%}".format,
    "probability": format_probability,
    "guarantee": _format_guarantee,
    "compress_json": _compress_json,
}
_environment.filters["spaced"] = lambda name: name.replace("_", " ")
_environment.globals["format_byline"] = lambda: (
    f"{datetime.now().astimezone():%Y-%m-%d %H:%M %Z}, by mdjax {__version__}"
)


def write_page(path: Path, template: str, metadata: ModelMetadata | None, **context: Any) -> None:
    """Renders `template` with the variables in `context`, and writes it atomically to `path`."""
    with write_file_atomically(path) as temporary_path:
        page = _environment.get_template(template).render(metadata=metadata, page_type=Path(template).stem, **context)
        temporary_path.write_text(page, encoding="utf-8", errors="backslashreplace")

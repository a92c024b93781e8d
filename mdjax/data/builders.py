"""TFDS builders that use mdjax's readers. Importing this module registers them for `tfds.load("ham10000")`."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from mdjax.data import catalog
from mdjax.data.examples import read_examples
from mdjax.data.images import decode_image, read_mask_with_shape, read_thumbnail
from mdjax.data.labels import DIAGNOSES
from mdjax.data.predefined_splits import SPLITS, get_predefined_splits
from mdjax.data.problems import raise_first_error
from mdjax.errors import InputError
from mdjax.system.files import write_json

tfds = catalog.import_tfds()

_MANIFEST_NAME = "files.json"
_TEXT_FEATURES = ("lesion", "patient", "sex", "site")


class PillowImage(tfds.features.Image):  # type: ignore[name-defined]
    """Stores the original bytes and decodes them as `read_image` does, since TensorFlow's decoder differs."""

    def decode_example(self, example: Any) -> Any:
        import tensorflow as tf

        return tf.ensure_shape(tf.numpy_function(decode_image, [example], tf.uint8, stateful=False), self.shape)

    def decode_example_np(self, example: bytes) -> np.ndarray:
        return decode_image(example)


class LesionBuilder(tfds.core.GeneratorBasedBuilder, skip_registration=True):  # type: ignore[name-defined,call-arg]
    """A builder that regenerates its records whenever the source files have changed."""

    VERSION = tfds.core.Version("1.0.0")
    code_path = None  # TFDS would search it for checksums, which needs a package that TFDS does not install.

    def is_prepared(self) -> bool:
        """Returns False, since only `download_and_prepare` receives a new `manual_dir` and can check the records."""
        return False

    def download_and_prepare(self, *, download_dir: Any = None, download_config: Any = None, **options: Any) -> None:
        config = download_config or tfds.download.DownloadConfig()
        manager = self._make_download_manager(download_dir, config)
        downloads: dict[str, str] = {}

        def download(urls: list[str]) -> list[Path]:
            downloads.update(zip(urls, map(str, manager.download(urls)), strict=True))
            return [Path(downloads[url]) for url in urls]

        self._examples = self._read_examples(download, config.manual_dir)
        manifest = {"stamp": _compute_examples_stamp(self._examples), "downloads": downloads}
        if self._read_manifest().get("stamp") != manifest["stamp"]:
            config = replace(config, download_mode=tfds.GenerateMode.REUSE_CACHE_IF_EXISTS)
        super().download_and_prepare(download_dir=download_dir, download_config=config, **options)
        write_json(Path(self.data_dir) / _MANIFEST_NAME, manifest)

    def as_dataset(self, *arguments: Any, **options: Any) -> Any:
        self._require_current_records()
        return super().as_dataset(*arguments, **options)

    def as_data_source(self, *arguments: Any, **options: Any) -> Any:
        self._require_current_records()
        return super().as_data_source(*arguments, **options)

    def _require_current_records(self) -> None:
        """Raises `InputError` if the records are stale, as they may be with `download=False` or a reused builder."""
        manifest = self._read_manifest()
        with suppress(KeyError, FileNotFoundError):
            if manifest["stamp"] == _compute_examples_stamp(
                self._read_examples(lambda urls: [Path(manifest["downloads"][url]) for url in urls])
            ):
                return
        raise InputError(f"{self._key}: has no records of its current files. Load it with download=True.")

    def _read_examples(self, download: catalog.DownloadFunction, manual_dir: Path | None = None) -> pd.DataFrame:
        return read_examples(catalog.locate_dataset(self._key, Path(self.data_dir_root), download, manual_dir))

    def _read_manifest(self) -> dict[str, Any]:
        path = Path(self.data_dir) / _MANIFEST_NAME
        return json.loads(path.read_text(encoding="utf-8")) if path.is_file() else {}

    @property
    def _key(self) -> str:
        return f"{self.name}/{self.builder_config.name}" if self.builder_config else self.name

    def _build_data_dir(self, given_data_dir: str | None) -> tuple[str, str]:
        """Returns a directory other than the default, from which TFDS would load records without this class."""
        root = Path(given_data_dir).expanduser() if given_data_dir else catalog.get_tfds_directory()
        return str(root), str(catalog.get_dataset_directory(root, self._key) / str(self.version))

    def _info(self) -> Any:
        features = {
            "image": PillowImage(shape=(None, None, 3)),
            "image_id": tfds.features.Text(),
            "mask": tfds.features.Image(shape=(None, None, 1), doc="1 is lesion. A single 0 if there is no mask."),
            "has_mask": np.bool_,
            "melanoma": tfds.features.ClassLabel(names=["other", "melanoma"], doc="-1 if unknown."),
            "diagnosis": tfds.features.ClassLabel(names=DIAGNOSES, doc="-1 if unknown or another."),
            "veil": tfds.features.ClassLabel(names=["absent", "present"], doc="-1 if unknown."),
            "age": np.float32,
        }
        return tfds.core.DatasetInfo(
            builder=self,
            description=self.__doc__,
            features=tfds.features.FeaturesDict(features | {name: tfds.features.Text() for name in _TEXT_FEATURES}),
            supervised_keys=("image", "mask" if self._key == "isic2018/task1" else "melanoma"),
            homepage=catalog.SOURCES[self._key].homepage,
        )

    def _split_generators(self, dl_manager: Any) -> dict[str, Iterator[tuple[str, dict[str, Any]]]]:
        splits, problems = get_predefined_splits(self._examples, None)
        raise_first_error(problems)
        examples = self._examples.assign(split="train" if splits is None else splits)
        return {split: self._generate_examples(rows) for split, rows in examples.groupby("split") if split in SPLITS}

    def _generate_examples(self, examples: pd.DataFrame) -> Iterator[tuple[str, dict[str, Any]]]:
        for row in examples.to_dict("records"):
            _, shape = read_thumbnail(row["path"], 32)  # A corrupt file raises here, not during training.
            mask = read_mask_with_shape(row["mask_path"], shape) if row["mask_path"] else np.zeros((1, 1), bool)
            Image.fromarray(mask.astype(np.uint8)).save(png := BytesIO(), "png")
            record = {
                "image": Path(row["path"]).read_bytes(),
                "image_id": row["image"],
                "mask": png.getvalue(),
                "has_mask": bool(row["mask_path"]),
                "diagnosis": row["diagnosis"] or -1,
            }
            flags = {name: -1 if pd.isna(row[name]) else int(row[name]) for name in ("melanoma", "veil")}
            yield row["image"], record | flags | {name: row[name] for name in ("age", *_TEXT_FEATURES)}


class Isic2018(LesionBuilder):
    """The training sets of the ISIC 2018 challenge (Codella et al., arXiv:1902.03368)."""

    BUILDER_CONFIGS = (
        tfds.core.BuilderConfig(name="task3", description="Diagnoses and lesion ids."),
        tfds.core.BuilderConfig(name="task1", description="Lesion masks."),
    )


class Isic2019(LesionBuilder):
    """The training set of the ISIC 2019 challenge. It holds all of HAM10000."""


class Ham10000(LesionBuilder):
    """HAM10000 (Tschandl, Rosendahl and Kittler, doi:10.1038/sdata.2018.161)."""


class Derm7pt(LesionBuilder):
    """The dermoscopic images of the seven-point checklist data set (Kawahara et al.), in its authors' split."""


class Ph2(LesionBuilder):
    """PH2, with masks and veil labels."""


def _compute_examples_stamp(examples: pd.DataFrame) -> str:
    files_stamp = catalog.compute_stamp(filter(None, [*examples["path"], *examples["mask_path"]]))
    return hashlib.sha256((examples.to_csv() + files_stamp).encode()).hexdigest()

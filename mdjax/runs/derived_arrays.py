"""Store entries that are computed from other entries: transformed copies of views, and network outputs."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import batched, chain
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from mdjax.config import Augmentation
from mdjax.data.blocks import Row
from mdjax.data.store import Entry, Store, read_rows
from mdjax.model.inference import MIN_FOLDED_IMAGE_COUNT, NetworkApply, compile_inference
from mdjax.networks.head import Outputs
from mdjax.networks.variables import Network, Variables, get_variable_shapes, hash_variables, select_variables
from mdjax.system.devices import (
    apply_padded,
    apply_to_examples,
    get_concurrent_call_count,
    get_inference_batch_size,
    get_preprocessing_batch_size,
    map_in_threads,
    map_over_batch,
    use_scoring_precision,
)
from mdjax.views import augment, superpixel_average
from mdjax.views.geometry import resize


def cache_superpixel_copies(store: Store, source: Entry, indices: np.ndarray, count: int) -> Entry:
    """Returns a copy of each view at `indices`, averaged within `count` superpixels."""
    return _cache_copies(store, "superpixel", source, indices, count, lambda _, view: superpixel_average(view, count))


def cache_augmented_copies(
    store: Store, source: Entry, indices: np.ndarray, settings: Augmentation, seed: int
) -> Entry:
    def augment_view(position: Array, view: Array) -> Array:
        return augment(jax.random.fold_in(jax.random.key(seed), position), view, settings)

    return _cache_copies(store, "augmented", source, indices, [settings.model_dump(), seed], augment_view)


def cache_resized_copies(store: Store, source: Entry, indices: np.ndarray, size: int) -> Entry:
    return _cache_copies(store, "resized", source, indices, size, lambda _, view: resize(view, (size, size)))


def _cache_copies(
    store: Store, kind: str, source: Entry, indices: np.ndarray, settings: Any, transform: Callable
) -> Entry:
    @use_scoring_precision()
    @jax.jit
    def transform_batch(rows: tuple[Array, Array]) -> Row:
        return {"view": map_over_batch(lambda row: transform(*row), rows).round().astype(np.uint8)}

    def transform_rows(positions: Sequence[int]) -> list[Row]:
        return apply_to_examples(
            transform_batch, [(position, read_rows(source.array, indices[position])) for position in positions]
        )

    def produce_rows(positions: Sequence[int]) -> Iterator[Row]:
        return chain.from_iterable(map_in_threads(transform_rows, batched(positions, get_preprocessing_batch_size())))

    depends_on = [kind, source.key, indices.tolist(), settings]
    return store.get(f"{kind} copies", depends_on, len(indices), produce_rows)


def cache_network_outputs(
    store: Store,
    title: str,
    network: Network,
    variables: Variables,
    inputs: Entry,
    depends_on: Any,
    rows: np.ndarray | None = None,
) -> Entry:
    """Returns the outputs of `network` for the `rows` of `inputs`, by default all."""
    array, row_keys = inputs.array, [] if rows is None else [rows.tolist()]
    rows = np.arange(len(array)) if rows is None else rows
    variables = select_variables(variables, template=get_variable_shapes(network, array.shape[1:]))
    # Rows of pooled features are so small that the calls would cost more than the arithmetic.
    batch_size = get_inference_batch_size() * (64 if is_pooled(inputs) else 1)

    def produce_rows(indices: Sequence[int]) -> Iterator[Row]:
        # Batch norm folding adds start-up time, which pays off only for a backbone on many rows.
        apply = compile_inference(
            NetworkApply(network), variables, folded=not is_pooled(inputs) and len(rows) >= MIN_FOLDED_IMAGE_COUNT
        )
        batches = (
            read_rows(array, rows[indices[start : start + batch_size]]) for start in range(0, len(indices), batch_size)
        )
        for results in map_in_threads(
            partial(apply_padded, apply, batch_size=batch_size), batches, get_concurrent_call_count()
        ):
            columns: dict[str, Any] = results._asdict() if isinstance(results, Outputs) else {"features": results}
            yield from (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))

    return store.get(title, [depends_on, inputs.key, hash_variables(variables), *row_keys], len(rows), produce_rows)


def is_pooled(inputs: Entry) -> bool:
    return inputs.array.shape[1] == 1

"""Results and compiled programs that outlive a process."""

from dataclasses import dataclass
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mdjax
from mdjax.system import disk_cache, programs

ARRAYS = {"kernel": np.arange(15, dtype=np.float32).reshape(3, 5), "count": np.arange(3)}


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(disk_cache, "get_cache_directory", lambda: tmp_path / "cache")
    return tmp_path / "cache"


def corrupt_files(cache_directory, pattern):
    (path,) = cache_directory.glob(pattern)
    content = bytearray(path.read_bytes())
    content[-2] ^= 1
    path.unlink()
    path.write_bytes(content)


def test_value_is_computed_once_for_each_version(cache_directory):
    values = [
        disk_cache.cache_value("key", version, lambda value=value: value) for value, version in enumerate("aabb", 1)
    ]
    assert values == [1, 1, 3, 3] and len(list(cache_directory.iterdir())) == 1


def test_value_is_computed_again_for_other_source_code(monkeypatch):
    disk_cache.cache_value("key", 0, lambda: "old")
    monkeypatch.setattr(disk_cache, "_hash_source_files", lambda: "edited")
    assert disk_cache.cache_value("key", 0, lambda: "new") == "new"


def test_process_whose_source_was_edited_neither_reads_nor_writes(monkeypatch, tmp_path):
    disk_cache.cache_value("key", 0, lambda: "before")
    (path := tmp_path / "edited.py").write_text("")
    with monkeypatch.context() as patch:
        patch.setattr(disk_cache, "_list_source_files", lambda: [path])
        assert disk_cache.cache_value("key", 0, lambda: "during") == "during"
    assert disk_cache.cache_value("key", 0, lambda: "after") == "before"


def test_corrupt_value_is_computed_again(cache_directory):
    disk_cache.cache_value("key", 0, lambda: b"old")
    corrupt_files(cache_directory, "*")
    assert disk_cache.cache_value("key", 0, lambda: b"new") == b"new"


def test_unwritable_cache_is_skipped(cache_directory):
    cache_directory.write_text("")
    assert disk_cache.cache_value("key", 0, lambda: 1) == 1
    assert disk_cache.cache_arrays("key", 0, lambda: ARRAYS) is ARRAYS


def test_cached_arrays_are_aligned_and_read_only():
    disk_cache.cache_arrays("key", 0, lambda: ARRAYS)
    arrays = disk_cache.cache_arrays("key", 0, dict)
    np.testing.assert_equal(arrays, ARRAYS)
    assert all(array.ctypes.data % 64 == 0 and not array.flags.writeable for array in arrays.values())


@pytest.mark.parametrize("pattern", ["*.arrays", "*.pickle"])
def test_modified_arrays_are_computed_again(cache_directory, pattern):
    disk_cache.cache_arrays("key", 0, lambda: ARRAYS)
    corrupt_files(cache_directory, pattern)
    assert disk_cache.cache_arrays("key", 0, lambda: ARRAYS) is ARRAYS


@dataclass(frozen=True)
class Power:
    exponent: int

    def __call__(self, x):
        TRACED_EXPONENTS.append(self.exponent)
        for _ in range(40):  # Slow enough to compile for JAX's own cache to keep it.
            x = jnp.sort(x, axis=-1)
        return x**self.exponent


TRACED_EXPONENTS = []


def run_as_new_process(f, x):
    """Returns the result, and whether `f` was traced."""
    programs._load_or_compile.cache_clear()
    TRACED_EXPONENTS.clear()
    return programs.compile_function(f, x, persistent=True)(x).tolist(), bool(TRACED_EXPONENTS)


def test_program_is_traced_once_for_each_function_shape_and_precision():
    x = np.array([3, 2], np.float32)
    assert [run_as_new_process(Power(2), x) for _ in range(2)] == [([4, 9], True), ([4, 9], False)]
    assert run_as_new_process(Power(3), x) == ([8, 27], True)
    assert run_as_new_process(Power(2), x[:1]) == ([9], True)
    with jax.default_matmul_precision("highest"):
        assert run_as_new_process(Power(2), x) == ([4, 9], True)
    assert run_as_new_process(Power(2), x) == ([4, 9], False)


def test_only_built_in_pytree_is_loaded_from_disk_and_its_arrays_stay_arguments():
    apply = programs.jit_persistently(lambda f, x: f(x))

    def apply_as_new_process(exponent, offset, mark=programs.BuiltIn):
        def add_offset(offset, x):  # Each definition has another address, as in another process.
            return Power(exponent)(x) + offset

        add_offset.__qualname__ += str(exponent)
        programs._load_or_compile.cache_clear()
        TRACED_EXPONENTS.clear()
        result = apply(mark(jax.tree_util.Partial(add_offset, np.float32(offset))), np.array([3, 2], np.float32))
        return result.tolist(), bool(TRACED_EXPONENTS)

    assert [apply_as_new_process(2, offset) for offset in (0, 1)] == [([4, 9], True), ([5, 10], False)]
    assert apply_as_new_process(3, 0) == ([8, 27], True)
    assert apply_as_new_process(2, 0, mark=lambda f: f) == ([4, 9], True)


def test_program_that_replaces_a_corrupt_one_can_be_loaded(cache_directory):
    x = np.array([3, 2], np.float32)
    run_as_new_process(Power(2), x)
    corrupt_files(cache_directory, "*")
    assert [run_as_new_process(Power(2), x) for _ in range(2)] == [([4, 9], True), ([4, 9], False)]


@pytest.mark.slow
@pytest.mark.parametrize(("image_count", "batch_size"), [(1, 1), (3, 4)])
def test_precompiled_classifiers_are_those_that_prediction_calls(image_count, batch_size):
    model = mdjax.load(Path(__file__).parents[1] / "models" / "format-2")
    lesions = [model.prepare(np.full((48, 64, 3), 128, np.uint8))] * image_count
    programs._load_or_compile.cache_clear()
    with model.precompile_classifiers(image_count):
        pass
    compilation_count = programs._load_or_compile.cache_info().misses
    model.classify(lesions, batch_size)
    assert programs._load_or_compile.cache_info().misses == compilation_count > 0

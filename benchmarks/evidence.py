"""Corrupted images per second of `weight_of_evidence`, against Captum's `Occlusion` and `torch.compile`.

mdjax's rate includes sampling the patches and, for the ensemble, the trees. The peers run the networks alone,
channels-last, in the same dtype and at the best of several batch sizes. All weights are random.
Above 224 px the peers also do less work: only torchvision's VGG16 pools to 7x7 before its dense layers.

    python -m benchmarks.evidence --json evidence.json
    python -m benchmarks.evidence --models ensemble --window 5 32 --peers
    python -m benchmarks.evidence --models ensemble --size 448 --peers captum torch.compile
    python -m benchmarks.evidence --models ensemble --check-memory --peers
"""

import itertools
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np

import mdjax
from benchmarks.arguments import create_argument_parser
from mdjax.benchmarking import harness, reporting
from mdjax.benchmarking.harness import Measurement
from mdjax.benchmarking.inputs import create_random_variables

CLASS_COUNT, FEATURE_COUNT, SAMPLE_COUNT = 7, 128, 10
ROUND_COUNT, LEAF_COUNT = 100, 31  # LightGBM's defaults.
MODELS = {"ensemble": (("vgg16", "resnet50"), 224), "densenet201": (("densenet201",), 256)}
PEER_PACKAGES = {"captum": "captum", "torch.compile": "torchvision"}
CPU_WINDOW_COUNT = 24
MEMORY_CHECK_FACTOR = 4
MEMORY_TOLERANCE = 1.25  # A process's peak varies by a tenth from run to run.


class Case(NamedTuple):
    model: str
    size: int
    window: int
    dtype: str
    backend: str

    @property
    def backbones(self) -> tuple[str, ...]:
        return MODELS[self.model][0]

    def __str__(self) -> str:
        return f"{' + '.join(self.backbones)}, {self.size} px, window {self.window}, {self.dtype}"


def measure_mdjax(case: Case, window_count: int, chunk_size: int | None) -> Measurement:
    import jax

    from mdjax.explain.evidence import weight_of_evidence
    from mdjax.explain.sampler import fit_patch_gaussian

    mdjax.configure_runtime()
    if case.dtype == "float32" and case.backend != "cpu":  # As in `mdjax explain`.
        jax.config.update("jax_default_matmul_precision", "highest")
    rng = np.random.default_rng(0)
    images = rng.uniform(0, 255, (2, case.size, case.size, 3)).astype(np.float32)
    explain = partial(
        weight_of_evidence, jax.random.key(0), create_random_predictor(rng, case), images[0], fit_patch_gaussian(images)
    )
    settings = select_windows(case, window_count)
    settings.update(window=case.window, samples=SAMPLE_COUNT, chunk_size=chunk_size)

    def time_sweep() -> tuple[float, list[tuple[float, int]]]:
        start_time, chunks = time.perf_counter(), []

        def record_chunk(count: int) -> None:
            chunks.append((time.perf_counter(), count))

        jax.block_until_ready(explain(target=None, num_train=7000, progress=record_chunk, **settings))
        return time.perf_counter() - start_time, chunks

    (cold_seconds, _), (seconds, chunks) = time_sweep(), time_sweep()
    if len(chunks) < 2:
        raise SystemExit(
            f"A steady rate needs at least 2 chunks; got {len(chunks)}. Raise --windows or lower --chunk-size."
        )
    end_times, counts = zip(*chunks, strict=True)
    # A short last chunk is padded, so it costs as much as the others.
    rate = (len(chunks) - 1) * counts[0] * SAMPLE_COUNT / (end_times[-1] - end_times[0])
    remaining_count = (case.size - case.window + 1) ** 2 - sum(counts)
    full_map_seconds = seconds + remaining_count * SAMPLE_COUNT / rate
    details = {
        "windows": sum(counts),
        "images_per_chunk": counts[0] * SAMPLE_COUNT,
        "sweep_seconds": round(seconds, 1),
        "full_map_seconds" + ("_estimated" if remaining_count else ""): round(full_map_seconds, 1),
    }
    return Measurement(str(case), "mdjax", max(cold_seconds - seconds, 0), rate, harness.get_jax_peak_bytes(), details)


def measure_peer(case: Case, peer: str) -> Measurement:
    from benchmarks import evidence_peers

    model = evidence_peers.Ensemble(case.backbones, FEATURE_COUNT, CLASS_COUNT)
    best_timing = evidence_peers.measure_best_batch_size(
        peer, model, size=case.size, window=case.window, dtype=case.dtype, on_gpu=case.backend == "gpu"
    )
    compile_seconds = 0.0 if peer == "captum" else best_timing.warm_up_seconds
    details = {"batch": best_timing.batch_size}
    return Measurement(str(case), peer, compile_seconds, best_timing.rate, harness.get_torch_peak_bytes(), details)


def select_windows(case: Case, window_count: int) -> dict[str, Any]:
    """Returns a stride and a region that give about `window_count` windows, spread over the image."""
    from mdjax.explain.windows import get_window_corners

    shape = (case.size, case.size)
    for stride in range(case.window, 0, -1):
        if len(corners := get_window_corners(shape, case.window, stride)) >= window_count:
            break
    if stride < case.window:
        return {"stride": stride}
    # The stride cannot exceed the window, so `region` selects a sparser set, with one pixel per window.
    region = np.zeros(shape, bool)
    region[tuple((np.random.default_rng(0).choice(corners, window_count, replace=False) + case.window // 2).T)] = True
    return {"stride": stride, "region": region}


def create_random_predictor(rng: np.random.Generator, case: Case) -> Callable[[Any], Any]:
    """Returns a function from an image to class probabilities: of one network, or of trees on their features."""
    import jax
    import jax.numpy as jnp

    from mdjax.networks.backbones import BACKBONES
    from mdjax.networks.head import Classifier, Head
    from mdjax.networks.trees import Forest, compute_forest_logits

    dtype = jnp.dtype(case.dtype)
    networks: list[Callable[[jax.Array], Any]] = []
    for name in case.backbones:
        module = Classifier(BACKBONES[name](dtype=dtype), Head((FEATURE_COUNT,), CLASS_COUNT, dtype=dtype))
        networks.append(
            partial(module.apply, jax.device_put(create_random_variables(module, (case.size, case.size, 3))))
        )

    # Every split is evaluated regardless of a tree's shape, so a chain costs as much as a fitted tree.
    split_shape, input_width = (ROUND_COUNT, CLASS_COUNT, LEAF_COUNT - 1), FEATURE_COUNT * len(networks)
    chain = np.eye(LEAF_COUNT, LEAF_COUNT - 1) - np.tri(LEAF_COUNT, LEAF_COUNT - 1, -1)
    forest = Forest(
        features=rng.integers(input_width, size=split_shape, dtype=np.int32),
        thresholds=rng.random(split_shape, np.float32),
        nan_goes_left=np.zeros(split_shape, bool),
        paths=np.tile(chain.astype(np.int8), (ROUND_COUNT, CLASS_COUNT, 1, 1)),
        values=rng.standard_normal((ROUND_COUNT, CLASS_COUNT, LEAF_COUNT), np.float32) / ROUND_COUNT,
        split_counts=np.zeros(input_width, np.int32),
    )

    def predict(image: jax.Array) -> jax.Array:
        outputs = [network(image[None]) for network in networks]
        if len(outputs) == 1:
            return jax.nn.softmax(outputs[0].logits[0])
        return jax.nn.softmax(
            compute_forest_logits(forest, jnp.concatenate([output.features[0] for output in outputs]))
        )

    return predict


def main(arguments: Sequence[str] | None = None) -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--peers", nargs="*", choices=PEER_PACKAGES, default=["captum"])
    parser.add_argument("--window", nargs="+", type=int, default=[15], help="window sizes, in pixels")
    parser.add_argument("--size", type=int, help="image size; by default that of the model's paper")
    parser.add_argument("--dtype", choices=("float32", "bfloat16", "float16"), default="float32")
    parser.add_argument("--windows", type=int, help=f"windows to time: {CPU_WINDOW_COUNT}, or a full map on a GPU")
    parser.add_argument("--chunk-size", type=int, help="windows evaluated at once; by default the library's choice")
    parser.add_argument("--check-memory", action="store_true", help="fail if more windows take more memory")
    options = parser.parse_args(arguments)
    for package in (PEER_PACKAGES[peer] for peer in options.peers):
        if not find_spec(package):
            parser.error(f"{package} is not installed: install mdjax[peers], or pass --peers with no names")

    machine = harness.run_in_fresh_process(harness.describe_machine)
    on_cpu, measurements, memory_ratios = machine["backend"] == "cpu", [], []
    for model, window in itertools.product(options.models, options.window):
        case = Case(model, options.size or MODELS[model][1], window, options.dtype, machine["backend"])
        window_count = options.windows or (CPU_WINDOW_COUNT if on_cpu else (case.size - window + 1) ** 2)
        counts = [window_count]
        if options.check_memory:
            counts.append(window_count * MEMORY_CHECK_FACTOR if on_cpu else window_count // MEMORY_CHECK_FACTOR)
        with harness.use_empty_caches():
            mdjax_measurements = {
                count: harness.run_in_fresh_process(measure_mdjax, case, count, options.chunk_size) for count in counts
            }
        memory_ratios.append(mdjax_measurements[max(counts)].peak_bytes / mdjax_measurements[min(counts)].peak_bytes)
        measurements += [
            *mdjax_measurements.values(),
            *(harness.run_in_fresh_process(measure_peer, case, peer) for peer in options.peers),
        ]

    reporting.report_measurements(measurements, machine, unit="Corrupted images", path=options.json)
    if max(memory_ratios) > MEMORY_TOLERANCE:
        sys.exit(f"Peak memory grew {max(memory_ratios):.2f}x with {MEMORY_CHECK_FACTOR}x the windows.")


if __name__ == "__main__":
    main()

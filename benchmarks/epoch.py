"""A real epoch, read from a store and augmented, beside the same step on data that is already on the device.

With --memory, it instead trains a tiny network on stores of these many images, and reports the peak memory.

    python -m benchmarks.epoch --json epoch.json
    python -m benchmarks.epoch --memory 5000 50000
"""

from typing import Any

import mdjax
from benchmarks import train_step
from benchmarks.arguments import create_argument_parser
from mdjax.benchmarking import harness, reporting
from mdjax.benchmarking.harness import Work


def create_work(network: str, batch_size: int, image_count: int, size: int) -> Work:
    mdjax.configure_runtime()
    from mdjax.benchmarking.workloads import create_epoch_work
    from mdjax.config import SegmenterConfig
    from mdjax.views import augment

    def augment_fn(key: Any, image: Any, label: Any) -> tuple[Any, Any]:
        return augment(key, image, SegmenterConfig().augmentation), label

    trainer, variables = train_step.create_trainer(network, None if network == "densenet_tiny" else augment_fn)
    return create_epoch_work(trainer, variables, size, batch_size, image_count)


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--network", default="densenet201")
    parser.add_argument("--batch", type=int, help="by default 64 on a GPU, and 8 on a CPU")
    parser.add_argument("--images", type=int, nargs="+", help="by default 500 batches on a GPU, and 12 on a CPU")
    parser.add_argument("--memory", type=int, nargs="+", metavar="IMAGES")
    options = parser.parse_args()
    machine = harness.run_in_fresh_process(harness.describe_machine)
    batch, batches = (8, 12) if machine["backend"] == "cpu" else (64, 500)
    network, batch, size = (
        ("densenet_tiny", 256, 64) if options.memory else (options.network, options.batch or batch, 256)
    )
    case = f"{network}, batch {batch}"
    measurements = [
        harness.measure_throughput(case, f"an epoch of {count:,}", create_work, network, batch, count, size, seconds=0)
        for count in options.memory or options.images or [batch * batches]
    ]
    if not options.memory:
        measurements.append(
            harness.measure_throughput(case, "the step alone", train_step.create_mdjax_work, network, batch)
        )
    reporting.report_measurements(measurements, machine, unit="Images", path=options.json)


if __name__ == "__main__":
    main()

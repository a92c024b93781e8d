"""Estimates the memory traffic of a bfloat16 training step on an H100, by compiling for a description of the card.

It needs `jax[cuda13]` but no GPU. Autotuning is off, so a real card may run other kernels.

    python -m benchmarks.gpu_traffic --network densenet201 --batch 64 --json traffic.json
"""

import json
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import pandas as pd

from benchmarks import train_step
from benchmarks.arguments import create_argument_parser

H100 = f"""
    platform_name: "CUDA"  runtime_version {{ major: 13 }}  dnn_version_info {{ major: 9 minor: 22 }}
    gpu_device_info {{
        cuda_compute_capability {{ major: 9 }}  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
        device_memory_size: {80 << 30}  memory_bandwidth: 3350000000000  l2_cache_size: {50 << 20}
        threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
        registers_per_block_limit: 65536  registers_per_core_limit: 65536  shared_memory_per_core: {228 << 10}
        shared_memory_per_block: {48 << 10}  shared_memory_per_block_optin: {227 << 10}
        block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
    }}
"""
METADATA_OPCODES = {"bitcast", "constant", "fusion-done", "get-tuple-element", "opt-barrier", "parameter", "tuple"}
COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
INSTRUCTION = re.compile(r"%(\S+) = (.*?) ([\w-]+)\((.*?)\)(.*)")


class Instruction(NamedTuple):
    opcode: str
    type: str
    operands: list[str]
    attributes: str

    @property
    def bytes(self) -> int:
        arrays = re.findall(r"[a-z]+(\d*)\[([\d,]*)\]", self.type)
        return sum(int(bits or 8) // 8 * math.prod(json.loads(f"[{shape}]")) for bits, shape in arrays)

    def find_attribute(self, pattern: str) -> str | None:
        return (match := re.search(pattern, self.attributes)) and match[1]


Computation = dict[str, Instruction]


def parse_module(text: str) -> dict[str, Computation]:
    """Returns the computations of optimized HLO by name, with the entry under "ENTRY"."""
    return {
        entry.strip() or name: {
            result: Instruction(opcode, type_, re.findall(r"%([\w.-]+)", operands), attributes)
            for result, type_, opcode, operands, attributes in INSTRUCTION.findall(body)
        }
        for entry, name, body in COMPUTATION.findall(text)
    }


def count_fusion_bytes(fusion: Computation) -> int:
    """Counts the outputs and the parameters, but only the slices of a parameter that is sliced or updated in place."""
    total = list(fusion.values())[-1].bytes
    for name, instruction in fusion.items():
        if instruction.opcode == "dynamic-update-slice":
            total -= instruction.bytes - fusion[instruction.operands[1]].bytes
        elif instruction.opcode == "parameter":
            read_bytes = [
                user.bytes if user.opcode in ("slice", "dynamic-slice") else instruction.bytes
                for user in fusion.values()
                if name in user.operands[user.opcode == "dynamic-update-slice" :]
            ]
            total += min(sum(read_bytes), instruction.bytes)
    return total


def iterate_kernels(module: dict[str, Computation], name: str = "ENTRY", count: int = 1) -> Iterator[dict]:
    """Yields each kernel's kind, launch count and bytes over all launches."""
    for instruction in module[name].values():
        callee = instruction.find_attribute(r"(?:body|calls|to_apply)=%([\w.-]+)")
        if instruction.opcode in ("while", "call"):
            trip_count = int(instruction.find_attribute(r'"known_trip_count":\{"n":"(\d+)"') or 1)
            yield from iterate_kernels(module, callee, count * trip_count)
        elif instruction.opcode not in METADATA_OPCODES:
            if instruction.opcode.startswith("fusion"):
                size = count_fusion_bytes(module[callee])
            else:
                size = instruction.bytes + sum(module[name][operand].bytes for operand in instruction.operands)
            kind = instruction.find_attribute(r'(?:custom_call_target="|kind=)([\w$]+)') or instruction.opcode
            yield {"kind": kind, "type": instruction.type, "kernels": count, "gigabytes": count * size / 1e9}


def compile_step(network: str, batch_size: int):
    os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"
    import jax
    from jax.experimental import topologies

    from mdjax.training import Batch

    (device,) = topologies.get_topology_desc("h100", "cuda", target_config=H100, topology="1x1x1").devices
    sharding = jax.sharding.make_single_device_sharding(device)
    batch = Batch(*train_step.create_examples(network, batch_size), np.ones(batch_size, np.float32))
    with mock.patch.object(jax, "default_backend", return_value="gpu"):  # It selects the dtype and some layers' forms.
        trainer, variables = train_step.create_trainer(network)
        shapes = jax.eval_shape(lambda: (jax.random.key(0), trainer.init(variables), batch))
        arguments = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding), shapes)
        lowered = jax.jit(trainer.train_step, donate_argnums=1).lower(*arguments)
    return lowered.compile({"xla_gpu_autotune_level": "0"})


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--network", default="densenet201")
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--hlo", type=Path, help="also write the optimized program to this file")
    options = parser.parse_args()
    compiled = compile_step(options.network, options.batch)
    if options.hlo:
        options.hlo.write_text(compiled.as_text())
    kernels = pd.DataFrame(iterate_kernels(parse_module(compiled.as_text())))
    by_kind = kernels.groupby("kind").sum(numeric_only=True).sort_values("gigabytes", ascending=False)
    totals = by_kind.sum().to_dict() | {"working_gibibytes": compiled.memory_analysis().temp_size_in_bytes / 2**30}
    print(by_kind.round(1).to_string(), *(f"{name}: {value:,.1f}" for name, value in totals.items()), sep="\n")
    if options.json:
        options.json.write_text(json.dumps(totals, indent=2) + "\n")


if __name__ == "__main__":
    main()

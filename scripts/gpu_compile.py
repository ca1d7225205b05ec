"""Compile a study for an H100 without a card, and say what it would launch and write.

XLA's CUDA compiler must be in the folder that CUDA_WHEELS names; docs/speed.md says how. It is set
up before JAX starts, so each study has a process of its own, which prints one line of JSON.
"""

import json
import math
import os
import re
import sys
from typing import Any, NamedTuple

H100 = {
    "threads_per_block_limit": 1024,
    "threads_per_warp": 32,
    "threads_per_core_limit": 2048,
    "shared_memory_per_block": 49_152,
    "shared_memory_per_block_optin": 232_448,
    "shared_memory_per_core": 233_472,
    "registers_per_core_limit": 65_536,
    "registers_per_block_limit": 65_536,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 65_535,
    "block_dim_limit_z": 65_535,
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "memory_bandwidth": 3_352_320_000_000,
    "l2_cache_size": 52_428_800,
    "device_memory_size": 84_978_434_048,
}
LAUNCHES = ("fusion", "copy", "copy-start", "custom-call", "sort")
IN_PLACE = re.compile("dynamic.update.slice|scatter")
INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(?P<name>\S+) = (?P<shapes>.*?) (?P<kind>[a-z-]+)\(")
ARRAY = re.compile(r"(?P<dtype>[a-z]+(?P<bits>\d*))\[(?P<dims>[\d,]*)\]")


class Cost(NamedTuple):
    kernels: int = 0
    bytes: int = 0

    def plus(self, other: "Cost", times: int = 1) -> "Cost":
        return Cost(self.kernels + times * other.kernels, self.bytes + times * other.bytes)


class Module:
    """A compiled program's text, as its computations by name."""

    def __init__(self, text: str) -> None:
        self.computations: dict[str, list[str]] = {}
        for line in text.splitlines():
            if header := re.match(r"(ENTRY )?%(\S+) \(.*\{$", line):
                lines = self.computations.setdefault("ENTRY" if header[1] else header[2], [])
            elif INSTRUCTION.match(line):
                lines.append(line)

    def cost(self, name: str = "ENTRY", depth: int = 0) -> Cost:
        """If only loops of unknown length, and branches, up to this depth take a turn, each one."""
        total = Cost()
        for line in self.computations[name]:
            instruction = INSTRUCTION.match(line)
            if instruction["kind"] in LAUNCHES:
                written = (
                    0 if IN_PLACE.search(instruction["name"]) else _size(instruction["shapes"])
                )
                total = total.plus(Cost(1, written))
            elif instruction["kind"] == "call":
                total = total.plus(self.cost(_named("to_apply", line), depth))
            elif turns := re.search(r'known_trip_count":\{"n":"(\d+)', line):
                total = total.plus(self.cost(_named("body", line), depth), int(turns[1]))
            elif instruction["kind"] == "while":
                total = total.plus(self.cost(_named("condition", line), depth))
                if depth:
                    total = total.plus(self.cost(_named("body", line), depth - 1))
            elif instruction["kind"] == "conditional" and depth:
                total = total.plus(max(self.cost(each, depth - 1) for each in _branches(line)))
        return total


def _named(role: str, line: str) -> str:
    return re.search(rf"{role}=%([\w.-]+)", line)[1]


def _branches(line: str) -> list[str]:
    if listed := re.search(r"branch_computations=\{(.*?)\}", line):
        return re.findall(r"%([\w.-]+)", listed[1])
    return [_named("true_computation", line), _named("false_computation", line)]


def _size(shapes: str) -> int:
    return sum(
        int(array["bits"] or 8) // 8 * math.prod(map(int, re.findall(r"\d+", array["dims"])))
        for array in ARRAY.finditer(shapes)
    )


def use_the_cuda_compiler() -> None:
    wheels = os.environ["CUDA_WHEELS"]
    sys.path.append(wheels)
    tools = f"--xla_gpu_cuda_data_dir={wheels}/nvidia/cuda_nvcc"
    os.environ["XLA_FLAGS"] = f"{tools} --xla_gpu_autotune_level=0"
    os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"
    os.environ["JAX_PLATFORMS"] = "cpu"
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "0"


def compile_for_an_h100(function: Any, *arguments: Any) -> Any:
    import jax
    from jax.experimental import topologies

    card = " ".join(f"{name}: {value}" for name, value in H100.items())
    description = (
        f"gpu_device_info {{ {card} cuda_compute_capability {{ major: 9 }} }} "
        'platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3" '
        "dnn_version_info { major: 9 minor: 8 } runtime_version { major: 12 minor: 9 }"
    )
    topology = topologies.get_topology_desc(
        "h100", "cuda", target_config=description, topology="1x1x1"
    )
    sharding = jax.sharding.SingleDeviceSharding(topology.devices[0])

    def on_the_card(array: Any) -> Any:
        kind = jax.typeof(array)
        return jax.ShapeDtypeStruct(kind.shape, kind.dtype, sharding=sharding)

    trace = function.trace(*jax.tree.map(on_the_card, arguments))
    return trace.lower(lowering_platforms=("cuda",)).compile()


def main(name: str, steps: int, seeds: int) -> None:
    use_the_cuda_compiler()
    from benchmark_gpu import REFIT_EVERY, study
    from gpu_waits import in_a_gpus_form

    from pp_bandits.execute.compiled import call

    with in_a_gpus_form():
        compiled = compile_for_an_h100(call, *study(name, steps, seeds))
    memory = compiled.memory_analysis()
    kept = memory.argument_size_in_bytes + memory.output_size_in_bytes
    module = Module(compiled.as_text())
    figures = {"memory": kept + memory.temp_size_in_bytes}
    for label, depth in (("always", 0), ("one turn", 1)):
        cost = module.cost(depth=depth)
        figures[label] = [each * REFIT_EVERY / steps for each in cost]
    print(json.dumps(figures))


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))

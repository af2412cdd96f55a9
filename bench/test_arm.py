"""Instructions a value on 64-bit Arm, for the NEON loops beside the portable ones.

qemu's times say nothing about a real CPU, but its log gives an exact count of instructions. A
figure is the difference between two lengths, which leaves out what a call costs only once.
"""

import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
BUILDS = ROOT / "build/c"
LIBRARIES = BUILDS / "arm64-root/usr/lib/aarch64-linux-gnu"


def build(compiler, folder):
    """Link arm_calls.c with that compiler's Release build of the library."""
    subprocess.run([ROOT / "tests/c/run", "aarch64_build"], check=True)
    program = folder / "arm_calls"
    sources = [ROOT / "bench/arm_calls.c", BUILDS / f"aarch64-{compiler}/libsecagg.a"]
    libraries = [LIBRARIES / "libcrypto.a", LIBRARIES / "libgmp.a", "-lm"]
    options = ["-O2", "-static", f"-I{ROOT / 'csrc'}", "-o", program]
    subprocess.run(["aarch64-linux-gnu-gcc", *options, *sources, *libraries], check=True)
    return program


def instruction_counts(log):
    """Yield the instructions from each call of start_counting to the next of stop_counting.

    qemu lists a block's instructions when it translates them, just before it first runs them. Each
    time that it runs a block, it logs "Trace 0: <the block's address> [...] <its function>".
    """
    block_sizes, listed, count = {}, 0, 0
    for line in log:
        if line.startswith("0x"):
            listed += 1
        elif line.startswith("Trace"):
            _, _, block, *_, function = line.split()
            if listed:
                block_sizes[block], listed = listed, 0
            if function == "start_counting":
                count = 0
            elif function == "stop_counting":
                yield count
            else:
                count += block_sizes[block]


def instructions_a_value(program):
    """Return {label: {kernel: instructions a value}}."""
    command = ["qemu-aarch64", "-cpu", "cortex-a53", "-d", "in_asm,exec,nochain", program]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as qemu:
        counts = list(instruction_counts(qemu.stderr))
        runs = [line.split("\t") for line in qemu.stdout]
    assert qemu.returncode == 0
    figures, shorter_runs = {}, {}
    for (label, kernel, values), count in zip(runs, counts, strict=True):
        if (label, kernel) in shorter_runs:
            fewer_values, lesser_count = shorter_runs[label, kernel]
            each = (count - lesser_count) / (int(values) - fewer_values)
            figures.setdefault(label, {})[kernel] = each
        else:
            shorter_runs[label, kernel] = int(values), count
    return figures


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_instructions_on_arm(compiler, tmp_path, report):
    for label, counts in instructions_a_value(build(compiler, tmp_path)).items():
        name = f"Arm, {compiler}: {label}"
        for kernel, count in counts.items():
            report(f"{name}, {kernel}", count, "instr/value")
        target = None if label.startswith("whole call") else 2
        report(f"{name}, portable over neon", counts["portable"] / counts["neon"], at_least=target)

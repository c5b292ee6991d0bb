"""src/machine/nvidia.h against NVIDIA's own headers, from its wheels or from a CUDA toolkit.

Whatever that file declares is found by reading it, so nothing can be added and go unchecked.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from harness import ROOT

OURS = re.sub(r"/\*.*?\*/", "", (ROOT / "src/machine/nvidia.h").read_text(), flags=re.S)
STRUCTS = dict(re.findall(r"struct (\w+) \{(.*?)\};", OURS, re.S))
FUNCTIONS = re.findall(r"^\s*([\w *]+)\(\*(\w+)\)\((.*?)\);", OURS, re.S | re.M)
CONSTANTS = re.findall(r"\b((?:ML|CU)_\w+) =", OURS)

# The types of NVIDIA's that each of ours stands for.
TYPES = {
    "ml_memory": ["nvmlMemory_t"],
    "ml_pci": ["nvmlPciInfo_t"],
    "ml_process": ["nvmlProcessInfo_t", "nvmlProcessInfo_v2_t"],
    "ml_utilization": ["nvmlUtilization_t"],
    "ml_process_sample": ["nvmlProcessUtilizationSample_t"],
    "cu_uuid": ["CUuuid"],
    "cu_lock_arguments": ["CUcheckpointLockArgs"],
    "cu_arguments": [f"CUcheckpoint{step}Args" for step in ("Checkpoint", "Restore", "Unlock")],
}
ZEROED = {"unused", "reserved"}  # We only ever pass zeros in these, so the size is all that counts.


def find_header(name):
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
    wheels = [path for folder in sys.path for path in Path(folder).glob("nvidia/*/include")]
    for folder in [*wheels, toolkit / "include"]:
        if (folder / name).exists():
            return folder / name
    pytest.skip(f"no {name}: install nvidia-nvml-dev and nvidia-cuda-runtime")


def compile_assertions(conditions):
    """Returns the compiler's complaints."""
    lines = [
        "#define NVML_NO_UNVERSIONED_FUNC_DEFS",  # It then declares the older versions too.
        f'#include "{find_header("nvml.h")}"',
        f'#include "{find_header("cuda.h")}"',
        f'#include "{ROOT}/src/machine/nvidia.h"',
        "#include <stddef.h>",
        "#define SAME(a, b) __builtin_types_compatible_p(__typeof__(a), __typeof__(b))",
        *(f'_Static_assert({condition}, "{condition}");' for condition in conditions),
    ]
    command = ["cc", "-fsyntax-only", "-w", "-xc", "-"]
    return subprocess.run(command, input="\n".join(lines), capture_output=True, text=True).stderr


def test_constants_have_nvidias_values():
    def theirs(name):
        if name.startswith("CU_STATE_"):
            return name.replace("CU_", "CU_PROCESS_")
        return re.sub("^CU_", "CUDA_", re.sub("^ML_", "NVML_", name))

    assert len(CONSTANTS) == OURS.count(" = ") - 1  # The other is in NVIDIA_FIND.
    assert not compile_assertions(f"{name} == {theirs(name)}" for name in CONSTANTS)


@pytest.mark.parametrize("name", sorted(set(STRUCTS) - {"ml_api", "cu_api"}))
def test_structs_are_laid_out_as_nvidias(name):
    ours, conditions = f"struct {name}", []
    for theirs in TYPES[name]:
        conditions += [f"{of}({ours}) == {of}({theirs})" for of in ("sizeof", "_Alignof")]
        for field in set(re.findall(r"(\w+)(?:\[\d+\])?[,;]", STRUCTS[name])) - ZEROED:
            conditions += [
                f"offsetof({ours}, {field}) == offsetof({theirs}, {field})",
                f"SAME((({ours} *)0)->{field}, (({theirs} *)0)->{field})",
            ]
    assert not compile_assertions(conditions)


def test_functions_have_nvidias_signatures():
    def matches(result, name, parameters):
        parameters = " ".join(parameters.split()).replace("struct ml_device *", "nvmlDevice_t ")
        parameters = parameters.replace("struct cu_context *", "CUcontext ")
        struct = re.search(r"struct (\w+)", parameters)
        spellings = [parameters]
        if struct:
            spellings = [parameters.replace(struct[0], theirs) for theirs in TYPES[struct[1]]]
        # An enum with no negative value is compatible with `unsigned`.
        return " || ".join(f"SAME({name}, {result.strip()}({each}))" for each in spellings)

    assert len(FUNCTIONS) == OURS.count("(*")
    assert not compile_assertions(matches(*function) for function in FUNCTIONS)


def test_a_wrong_declaration_would_be_caught():
    assert compile_assertions(["SAME(cuInit, unsigned(int))"])
    assert compile_assertions(["SAME(nvmlDeviceGetCount_v2, unsigned(unsigned long *))"])

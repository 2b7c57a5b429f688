"""Compares the emulator with the wheels of torch_npu, which it downloads and reads but never installs or imports.

python tests/emulator/compare_with_vendor.py [--wheels FOLDER] [RELEASE ...]
"""

import argparse
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import torch
import yaml

from npu_inductor import emulator
from npu_inductor.emulator.device.stacks import STACKS

DECLARATIONS = "torch_npu/csrc/aten/npu_native_functions_by_codegen.yaml"
ATTENTION = [f"npu_fusion_attention{suffix}" for suffix in ("", "_grad", "_v3", "_grad_v3")]
OPERATORS = [*ATTENTION, "_npu_dtype_cast", "_npu_dtype_cast_backward", "_npu_dropout", "npu_dropout_backward"]
OPERATORS += ["npu_weight_quant_batchmatmul", "npu_quant_matmul", "npu_convert_weight_to_int4pack"]
# torch would decompose these, so a kernel of the device's own changes what is traced.
COMPOSITES = ["to.dtype", "dropout", "dropout_", "matmul", "linear", "scaled_dot_product_attention"]


def download(release, folder):
    pattern = f"torch_npu-{release}-*.whl"
    if not any(folder.glob(pattern)):
        platform = ["--python-version", "3.11", "--platform", "manylinux_2_28_x86_64", "--only-binary", ":all:"]
        pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--dest", str(folder), *platform]
        if subprocess.run([*pip, f"torch-npu==={release}"]).returncode:
            sys.exit(f"pip could not download torch-npu {release}.")
    return next(folder.glob(pattern))


def vendor_facts(wheel, operators):
    with zipfile.ZipFile(wheel) as archive:
        sections = yaml.safe_load(archive.read(DECLARATIONS))
        has_nodes = "torch_npu/npu/_npugraph_conditional_nodes.py" in archive.namelist()
    custom = {entry["func"].partition("(")[0]: entry for entry in sections["custom"]}
    kernels = {
        (entry if isinstance(entry, str) else entry["func"]).partition("(")[0] for entry in sections["supported"]
    }
    facts = {"conditional nodes": has_nodes, **{f"kernel for aten::{name}": name in kernels for name in COMPOSITES}}
    for name in operators & custom.keys():
        tags = custom[name].get("tags", [])
        facts[f"schema of {name}"] = str(torch._C.parse_schema(f"npu::{custom[name]['func']}"))
        facts[f"tags of {name}"] = {tags} if isinstance(tags, str) else set(tags)
    return facts


def emulator_facts(operators):
    facts = {"conditional nodes": hasattr(torch.npu.NPUGraph, "begin_capture_to_if_node")}
    for name in COMPOSITES:
        facts[f"kernel for aten::{name}"] = torch._C._dispatch_has_kernel_for_dispatch_key(
            f"aten::{name}", "PrivateUse1"
        )
    for name in operators:
        packet, _, overload = name.partition(".")
        if op := getattr(getattr(torch.ops.npu, packet, None), overload or "default", None):
            facts[f"schema of {name}"] = str(op._schema)
            facts[f"tags of {name}"] = {tag.name for tag in op.tags}
    return facts


def differences(wheel):
    """Returns the number of facts compared with the emulator as it is installed, and those that differ."""
    defined = (name.removeprefix("npu::") for name in torch._C._dispatch_get_all_op_names() if name.startswith("npu::"))
    operators = {*OPERATORS, *defined}
    theirs, ours = vendor_facts(wheel, operators), emulator_facts(operators)
    subjects = sorted(theirs.keys() | ours.keys())
    return len(subjects), [
        f"{subject}\n    vendor:   {theirs.get(subject)}\n    emulator: {ours.get(subject)}"
        for subject in subjects
        if theirs.get(subject) != ours.get(subject)
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("releases", nargs="*", default=[stack.torch_npu for stack in STACKS.values()])
    parser.add_argument("--wheels", type=Path, help="a folder in which the wheels are found or kept")
    options = parser.parse_args()
    agrees = True
    with tempfile.TemporaryDirectory() as scratch:
        for release in options.releases:
            emulator.install(torch_npu=release)
            count, found = differences(download(release, options.wheels or Path(scratch)))
            print(f"torch_npu {release}: {len(found)} of {count} facts differ", *found, sep="\n  ")
            agrees &= not found
    sys.exit(not agrees)


if __name__ == "__main__":
    main()

"""The package keeps its structure: imports point one way, and each folder keeps to its job."""

import ast
import functools
import graphlib
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

import npu_inductor
from npu_inductor.errors import ToolchainError

PACKAGE = Path(npu_inductor.__file__).parent
# A module may import from its own layer and from those below. Any part that is not listed is at the top.
LAYERS = (
    "emulator",
    "cache.plans",
    "debug",
    "report",
    "autograph",
    "cache.keys",
    "frontend",
    "codegen",
    "passes",
    "options",
    "ir",
    "targets",
    "runtime",
    "cache",
    "plan",
    "errors",
)
DEPTH = {part: depth for depth, part in enumerate(LAYERS, start=1)}
OTHER_LIBRARIES_NAMES = {"_replace", "_asdict", "_fields", "_make", "_handle", "_SubParsersAction"}
MODULES = {".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): path for path in PACKAGE.rglob("*.py")}


def imports(nodes):
    """The modules that these statements name, at any depth."""
    for node in (inner for outer in nodes for inner in ast.walk(outer)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
            yield from (name if {name, f"{name}.__init__"} & MODULES.keys() else node.module for name in names)


@functools.cache
def statements(module):
    return ast.parse(MODULES[module].read_text()).body


def depth(module):
    parts = module.split(".")[1:]
    return DEPTH.get(".".join(parts[:2])) or DEPTH.get(".".join(parts[:1]), 0)


def test_imports_point_down():
    upward = {
        f"{module} imports {used}"
        for module in MODULES
        for used in imports(statements(module))
        if used.partition(".")[0] == "npu_inductor" and depth(used) < depth(module)
    }
    assert not upward


def test_no_modules_import_each_other():
    """Imports inside functions and under TYPE_CHECKING count too."""
    graph = {module.removesuffix(".__init__"): set(imports(statements(module))) for module in MODULES}
    del graph["npu_inductor"]  # it imports its exports only when they are used
    graphlib.TopologicalSorter(graph).prepare()


def within(module, *parts):
    return f"{module}.".startswith(tuple(f"npu_inductor.{part}." for part in parts))


def test_the_ir_and_the_passes_import_no_runtime():
    modules = [module for module in MODULES if within(module, "ir", "passes")]
    assert not {(module, used) for module in modules for used in imports(statements(module)) if within(used, "runtime")}


def test_the_plan_imports_only_the_standard_library():
    named = {used for module in MODULES if within(module, "plan") for used in imports(statements(module))}
    foreign = {used for used in named if used.partition(".")[0] not in sys.stdlib_module_names}
    assert not {used for used in foreign if not within(used, "plan", "errors")}


def offenders(modules, offends):
    return sorted(
        {
            f"{MODULES[module].relative_to(PACKAGE)}:{node.lineno}"
            for module in modules
            for statement in statements(module)
            for node in ast.walk(statement)
            if offends(node)
        }
    )


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def uses_private_api(node):
    """An import of one of torch's private names, or a private attribute that is not the package's own."""
    if isinstance(node, ast.Import | ast.ImportFrom):
        paths = [f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".") for alias in node.names]
        return any(path[0] in ("torch", "torch_npu") and any(map(is_private, path)) for path in paths)
    if not (isinstance(node, ast.Attribute) and is_private(node.attr)):
        return False
    owner = ast.unparse(node.value)
    if re.fullmatch(r"(torch\.ops\.\w+|aten|prims)", owner):  # an operator's name, as it stands in graphs
        return False
    return owner.partition(".")[0] == "torch" or node.attr not in own_private_names() | OTHER_LIBRARIES_NAMES


@functools.cache
def own_private_names():
    nodes = [node for module in MODULES for statement in statements(module) for node in ast.walk(statement)]
    assigned = (node for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store))
    classes = (node for node in nodes if isinstance(node, ast.ClassDef))
    members = [member for owner in classes for member in owner.body]
    return (
        {node.attr for node in assigned if ast.unparse(node.value) == "self"}
        | {member.name for member in members if isinstance(member, ast.FunctionDef)}
        | {ast.unparse(member.target) for member in members if isinstance(member, ast.AnnAssign)}
    )


def test_private_torch_names_stay_in_their_folders():
    allowed = ("frontend.dynamo", "autograph.dynamo", "exporter", "runtime.torch_internals", "emulator")
    modules = {module for module in MODULES if not within(module, *allowed)}
    # These use private names of Triton and of torch_npu.
    drivers = ("runtime.triton.interpreter", "runtime.triton.ascend", "codegen.triton.ascend.vendor_script")
    assert not offenders({module for module in modules if not within(module, *drivers)}, uses_private_api)
    assert not offenders(modules, lambda node: uses_private_api(node) and re.search(r"\btorch\.", ast.unparse(node)))


def compares_a_targets_name(node):
    sides = map(ast.unparse, (node.left, *node.comparators)) if isinstance(node, ast.Compare) else ()
    return any(re.search(r"\btarget\.name$|(plan|options|manifest)\.target$|'ascend'", side) for side in sides)


def checks_a_targets_class(node):
    is_test = isinstance(node, ast.Call) and ast.unparse(node.func) == "isinstance"
    return is_test and re.search(r"\wTarget\b", ast.unparse(node.args[1]))


def test_only_targets_ask_which_target_it_is():
    modules = [module for module in MODULES if not within(module, "targets")]
    assert not offenders(modules, compares_a_targets_name)
    # A back end may assert that it was given its own kind.
    shared = [module for module in modules if not within(module, "codegen.cpp", "codegen.triton")]
    assert not offenders(shared, checks_a_targets_class)


def test_folders_stay_small():
    sizes = Counter(path.parent for path in MODULES.values() if path.stem != "__init__")
    assert {folder.name for folder, size in sizes.items() if size > 14} <= {"lowerings"}


def python(code):
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return run.stdout.split()


def test_the_package_and_its_help_import_nothing_heavy():
    loaded = python("import sys, npu_inductor, npu_inductor.cli; print(*sys.modules)")
    assert not {"torch", "sympy", "jinja2", "triton", "numpy"} & set(loaded)


def test_the_runtime_needs_no_dynamo_sympy_or_jinja():
    runtime = [module for module in MODULES if module.startswith("npu_inductor.runtime.")]
    named = {used for module in runtime for used in imports(statements(module))}
    assert not [used for used in named if used.startswith(("torch._dynamo", "torch._inductor", "sympy", "jinja2"))]


def test_a_missing_triton_gets_its_command(monkeypatch):
    from npu_inductor.runtime.triton import compiler

    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(ToolchainError, match="pip install 'triton>=") as caught:
        compiler.import_triton()
    assert sys.executable in str(caught.value)

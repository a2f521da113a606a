"""The layout's rules: what may import what, and where names of algorithms and private names of torch may stand."""

import ast
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

import hotloop
from hotloop.agents import BUILT_IN

ROOT = Path(hotloop.__file__).parent
FILES = {".".join(file.relative_to(ROOT.parent).with_suffix("").parts): file for file in ROOT.rglob("*.py")}
FLOORS = [
    {"docstrings", "errors", "interrupts", "module", "trees"},
    {"settings"},
    {"graphs", "spaces", "values", "losses"},
    {"system"},
    {"contract", "kernels"},
    {"optim", "nets", "envs"},
    {"replay", "flow", "planning", "runtime"},
    {"agents", "data"},
    {"io"},
    {"policies"},
    {"training"},
    {"reports", "__init__"},
    {"testing"},
    {"cli"},
    {"__main__"},
]
FLOOR_OF = {package: number for number, floor in enumerate(FLOORS) for package in floor}


def package_of(module):
    return module.split(".")[1]


def imported_files(source):
    """Those inside functions and under TYPE_CHECKING too."""
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "use absolute imports"
            names += [f"{node.module}.{alias.name}" for alias in node.names]
    found = set()
    for name in (name for name in names if name.split(".")[0] == "hotloop"):
        parent = name.rpartition(".")[0]
        found.add(next(x for x in (name, f"{name}.__init__", parent, f"{parent}.__init__") if x in FILES))
    return found


def imports_from_above(package, source):
    used = {package_of(module) for module in imported_files(source)} - {package}
    return {other for other in used if FLOOR_OF[other] >= FLOOR_OF[package]}


def test_imports_go_down():
    assert imports_from_above("nets", "from hotloop import envs, spaces\nimport hotloop.replay") == {"envs", "replay"}
    for module, file in FILES.items():
        assert not imports_from_above(package_of(module), file.read_text()), file


def test_no_files_import_each_other():
    imports = {module: imported_files(file.read_text()) for module, file in FILES.items()}
    graphlib.TopologicalSorter(imports).prepare()
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(imports | {"hotloop.training.loop": {"hotloop.training.trainer"}}).prepare()


def algorithms_named(source):
    """In code, not in prose: as part of an identifier, as an imported module, or as a whole string."""
    words = []
    for node in ast.walk(ast.parse(source)):
        words += [getattr(node, field) or "" for field in ("id", "attr", "name", "module") if hasattr(node, field)]
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and node.value.isalnum():
            words.append(node.value)
    return {
        name
        for name in BUILT_IN
        for word in words
        if re.search(rf"(?<![A-Z]){name}|(?<![a-z]){name.lower()}(?![a-z])", word)
    }


def test_only_the_agents_know_an_algorithm_by_name():
    assert algorithms_named("from hotloop.agents.mpc import X\nisinstance(c, FMQController) or n == 'dqn'") == {
        "MPC",
        "FMQ",
        "DQN",
    }
    # The front page exports them, and the doctor's cases are small settings for each entry of the table.
    allowed = {"hotloop.__init__", "hotloop.testing.agreement"}
    for module, file in FILES.items():
        if package_of(module) != "agents" and module not in allowed:
            assert not algorithms_named(file.read_text()), file


def test_private_names_of_torch_stay_in_one_package():
    private = re.compile(r"\btorch(\.\w+)*\._[A-Za-z]|\btorch\.ops\b")
    assert {package_of(module) for module, file in FILES.items() if private.search(file.read_text())} == {"graphs"}


def test_only_the_importer_unpickles():
    unpickling = re.compile(r"(?<!safetensors\.)torch\.load\(|import pickle")
    assert [file.name for file in FILES.values() if unpickling.search(file.read_text())] == ["sample_factory.py"]


def test_importing_hotloop_leaves_the_heavy_packages_alone():
    heavy = {"numba", "triton", "tyro", "vizdoom", "h5py", "rich", "torch._dynamo"}
    script = f"import sys, hotloop; print({heavy} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "set()\n"

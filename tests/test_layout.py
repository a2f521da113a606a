"""A package imports only from the floors below it."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import hotloop

ROOT = Path(hotloop.__file__).parent
FLOORS = [
    {"errors", "module", "trees"},
    {"contract"},
    {"runtime", "spaces", "values"},
    {"kernels", "nets", "envs"},
    {"replay", "flow", "planning"},
    {"agents", "data"},
    {"training"},
    {"__init__"},
    {"cli", "testing"},
    {"__main__"},
]
FLOOR_OF = {package: number for number, floor in enumerate(FLOORS) for package in floor}


def imports_from_above(package, source):
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "use absolute imports"
            names += [f"{node.module}.{alias.name}" for alias in node.names]
    used = {f"{name}.__init__".split(".")[1] for name in names if name.split(".")[0] == "hotloop"} - {package}
    return {other for other in used if FLOOR_OF.get(other, FLOOR_OF["__init__"]) >= FLOOR_OF[package]}


def test_imports_go_down():
    assert imports_from_above("nets", "from hotloop import envs, spaces\nimport hotloop.replay") == {"envs", "replay"}
    for file in ROOT.rglob("*.py"):
        assert not imports_from_above(file.relative_to(ROOT).parts[0].removesuffix(".py"), file.read_text()), file


def test_only_the_importer_unpickles():
    unpickling = re.compile(r"(?<!safetensors\.)torch\.load\(|import pickle")
    users = [file.name for file in ROOT.rglob("*.py") if unpickling.search(file.read_text())]
    assert users == ["sample_factory.py"]


def test_importing_hotloop_leaves_the_heavy_packages_alone():
    heavy = {"numba", "triton", "tyro", "vizdoom", "h5py", "rich", "torch._dynamo"}
    script = f"import sys, hotloop; print({heavy} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "set()\n"

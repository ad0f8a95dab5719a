"""The package's layers, as the manual's map lists them."""

import ast
import re
from pathlib import Path

import gan

LAYERS = "system data presets config networks methods metrics kinds run training paper cli"
SOURCES = {path: path.read_text(encoding="utf-8") for path in Path(gan.__file__).parent.rglob("*.py")}


def test_imports_run_one_way():
    layers, edges = LAYERS.split(), set()
    for path, source in SOURCES.items():
        own = path.relative_to(Path(gan.__file__).parent).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "gan":
                edges |= {(own, f"{node.module}.{name.name}".split(".")[1]) for name in node.names}
    assert ("training", "methods") in edges
    assert not {
        (a, b) for a, b in edges if b not in (layers[: layers.index(a) + 1] if a in layers else layers)
    }


def test_no_private_name_of_torch_is_used():
    assert not [
        path.name for path, source in SOURCES.items() if re.search(r"\btorch[.\w]*\._[a-zA-Z]", source)
    ]

"""A class name has one meaning in the whole project."""

import ast
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).parent.parent


def test_no_class_name_is_defined_twice():
    places = defaultdict(list)
    for path in [*ROOT.glob("metrics_core/**/*.py"), *ROOT.glob("service/**/*.py")]:
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ClassDef):
                # To a reader, `_Row` and `Row` are the same word.
                places[node.name.lstrip("_")].append(f"{path.relative_to(ROOT)}:{node.lineno}")
    assert "Reporter" in places
    assert {name: found for name, found in places.items() if len(found) > 1} == {}

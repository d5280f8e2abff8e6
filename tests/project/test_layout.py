import ast
from pathlib import Path

import jaxslide

ORDER = "core ops model decoding storage checkpoints text training bench cli".split()  # noqa: SIM905


def test_imports_point_one_way():
    root = Path(jaxslide.__file__).parent
    for rank, folder in enumerate(ORDER):
        for path in (root / folder).rglob("*.py"):
            imports = (
                n for n in ast.walk(ast.parse(path.read_bytes())) if isinstance(n, ast.ImportFrom)
            )
            used = {n.module.split(".")[1] for n in imports if n.module.startswith("jaxslide.")}
            assert used <= set(ORDER[: rank + 1]), path

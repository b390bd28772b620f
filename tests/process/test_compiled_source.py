"""What the source of a compiled module must not do, since mypyc would get it wrong without a word."""

import ast
import tomllib

from scripts.environments import ROOT


def compiled_modules():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    hook = project["tool"]["hatch"]["build"]["targets"]["wheel"]["hooks"]["custom"]
    listed, left_out = (
        {path for each in hook[key] for path in ROOT.glob(each)} for key in ("modules", "except")
    )
    return sorted(listed - left_out)


def late_reads(source):
    """The assignments of several names that read one of them after its own place."""
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Assign(targets=[ast.Tuple(elts=targets)], value=ast.Tuple(elts=values)):
                for place, value in enumerate(values):
                    if set(map(ast.unparse, ast.walk(value))) & set(map(ast.unparse, targets[:place])):
                        yield ast.unparse(node)


def test_no_assignment_reads_a_name_whose_type_it_has_just_narrowed():
    assert list(late_reads("a.b, c = None, a.b\nc, a.b = a.b, None")) == ["a.b, c = (None, a.b)"]
    assert [(path.name, line) for path in compiled_modules() for line in late_reads(path.read_text())] == []


def test_no_class_is_hidden_from_the_collector():
    assert [path.name for path in compiled_modules() if "acyclic=" in path.read_text()] == []


def test_no_plain_class_inherits_from_a_compiled_one():
    compiled, closed, heirs = compiled_modules(), set(), []
    for path in sorted(ROOT.glob("*/capq/**/*.py")):
        module = ".".join(path.relative_to(ROOT).with_suffix("").parts[1:])
        nodes = list(ast.walk(ast.parse(path.read_text())))
        imports = (node for node in nodes if isinstance(node, ast.ImportFrom))
        origins = {
            each.asname or each.name: (node.module, each.name) for node in imports for each in node.names
        }
        for node in (node for node in nodes if isinstance(node, ast.ClassDef)):
            if path not in compiled:
                heirs += [
                    (node.name, origins.get(ast.unparse(base).partition("[")[0])) for base in node.bases
                ]
            else:
                closed.add((module, node.name))

    assert ("capq.frontend.exchange", "Exchange") in closed
    assert [(name, base) for name, base in heirs if base in closed] == []


def test_no_compiled_coroutine_waits_while_it_handles_an_exception():
    handlers = (ast.AsyncWith, ast.ExceptHandler)
    for path in compiled_modules():
        assert "import anyio" not in path.read_text(), path
        for node in (node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, handlers)):
            assert not any(isinstance(each, ast.Await | ast.AsyncWith) for each in ast.walk(node)), path

"""Imports point one way, and no module reaches into another's private names."""

import ast
import graphlib
from pathlib import Path

PACKAGE = Path(__file__).parent.parent / "secagg"
# A room may import those of an earlier row. All that is not listed comes after them.
ROWS = [
    ["_base"],
    ["_native"],
    ["_codec"],
    ["_schemes"],
    ["_values"],
    ["_protocol"],
    ["_node", "_aggregator"],
    ["_parties"],
    ["_link"],
]
ROW_OF = {room: row for row, rooms in enumerate(ROWS) for room in rooms} | {"_libsecagg": 0}
ABOVE = {"training": 1, "federation": 2, "_study": 3, "__init__": 4, "_table_study": 4}
ABOVE |= {"integrations": 5, "_cli": 6}
TREES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts): ast.parse(path.read_text())
    for path in PACKAGE.rglob("*.py")
}


def imports(module):
    """The modules of the package that one imports, even inside a function or for types alone."""
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.ImportFrom) and node.level:
            start = module.split(".")[: -node.level] + (
                node.module.split(".") if node.module else []
            )
            for alias in node.names:
                inner = [*start, alias.name]
                options = (inner, [*inner, "__init__"], start, [*start, "__init__"])
                yield next((m for m in map(".".join, options) if m in TREES), ".".join(start))


def rank(module):
    room = module.partition(".")[0]
    return ROW_OF.get(room, len(ROWS) + ABOVE.get(room, 0))


def test_imports_point_one_way():
    wrong = [
        (module, imported)
        for module in TREES
        for imported in imports(module)
        if module != "__main__"
        and module.partition(".")[0] != imported.partition(".")[0]
        and (rank(imported) > rank(module) or rank(imported) == rank(module) < len(ROWS))
    ]
    assert wrong == []


def test_there_is_no_cycle():
    graph = {module: set(imports(module)) - {module} for module in TREES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) >= len(TREES) > 100


def test_only_the_native_room_touches_ffi():
    users = {
        module.partition(".")[0]
        for module, tree in TREES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.alias) and node.name in ("ffi", "lib")
    }
    assert users == {"_native"}


def test_federation_has_one_way_into_training():
    doors = {
        i
        for m in TREES
        if m.startswith("federation")
        for i in imports(m)
        if i.startswith("training._")
    }
    assert len(doors - {"training.__init__"}) == 1


def test_no_module_reaches_into_anothers_private_names():
    def names(tree):
        for node in ast.walk(tree):
            if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                yield node.attr
            elif isinstance(node, ast.FunctionDef):
                yield node.name
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                yield node.id

    defined = {module: set(names(tree)) for module, tree in TREES.items()}
    # A named tuple's interface and a tensor's count of writes are named like this too.
    ours = set().union(*defined.values()) - {"_fields", "_make", "_version"}
    reaches = [
        f"{module}:{node.lineno} {node.attr}"
        for module, tree in TREES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute)
        and node.attr.startswith("_")
        and not node.attr.startswith("__")
        and node.attr in ours - defined[module]
        and ast.unparse(node.value) not in ("self", "cls", "super()")
    ]
    assert reaches == []


def test_only_the_table_asks_whether_a_site_has_a_budget():
    """The others here make a budget from a site's file, store it, or print it for the operator."""
    readers = {
        module
        for module, tree in TREES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute) and node.attr in ("budget", "has_budget")
    }
    assert readers == {
        "_node.disclosure",
        "_node.rules",
        "_node.site_config",
        "_node.site_policy",
        "_cli.audit",
    }


def test_no_two_classes_share_a_name():
    names = [n.name for tree in TREES.values() for n in tree.body if isinstance(n, ast.ClassDef)]
    assert {name for name in names if names.count(name) > 1 and name[0] != "_"} == set()

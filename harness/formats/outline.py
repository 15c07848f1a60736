"""What Python code imports, defines and calls. Comments and docstrings never count."""

import ast
import re
import textwrap
from collections.abc import Iterator
from functools import cached_property

from harness.core.text import syntax_tree

_STATEMENT_START = re.compile(r"^(?=[A-Za-z_@])", re.M)
_NATIVE_COMMENT = re.compile(r"""("(?>(?:\\.|[^"\\\n])*)"?)|//[^\n]*|/\*.*?(?:\*/|\Z)""", re.S)
_COMMENT_IN_LITERAL = re.compile(r"//(?:(?!\\n[\"'])[^\n])*|/\*.*?(?:\*/|\Z)", re.S)
_BIND_ANY_NAME = {"exec", "globals", "locals", "vars", "setattr"}
_MAX_CUTS = 20


class Outline:
    """Of a file with a syntax error, it covers the statements before that."""

    def __init__(self, source: str) -> None:
        self._tree, self._unparsed = _parse_start(source)
        self.is_whole = not self._unparsed
        self.nodes = list(ast.walk(self._tree))

    @cached_property
    def imports(self) -> list[str]:
        """`from .a import b` gives `.a.b`. Modules that a call imports by a written name come last."""
        modules = [full for _, full in self._aliases()]
        for node in self.nodes:
            match node:
                case ast.Call(func=function, args=[ast.Constant(value=str(module)), *_]):
                    is_built_in = isinstance(function, ast.Name) and function.id == "__import__"
                    if is_built_in or self.full_name(function) == "importlib.import_module":
                        modules.append(module)
        return modules

    @cached_property
    def strings(self) -> list[str]:
        """In the file's order."""
        unused = {node.value for node in self.nodes if isinstance(node, ast.Expr)}
        constants = (node for node in self.nodes if isinstance(node, ast.Constant) and node not in unused)
        return [node.value for node in sorted(constants, key=_position) if isinstance(node.value, str)]

    @cached_property
    def embedded(self) -> list["Outline"]:
        """The Python in its strings, such as a kernel that it writes to a file and imports."""
        return [Outline(textwrap.dedent(text)) for text in self.strings if "import " in text]

    def full_name(self, node: ast.expr) -> str | None:
        """None for what does not come from an import."""
        attributes: list[str] = []
        while isinstance(node, ast.Attribute):
            attributes.append(node.attr)
            node = node.value
        if not isinstance(node, ast.Name):
            return None
        origin = self._origins.get(node.id)
        if origin is None and "*" in self._origins and node.id not in self._top_level:
            origin = self._origins["*"].replace("*", node.id)
        return origin and ".".join([origin, *reversed(attributes)])

    def defines(self, name: str) -> bool:
        """At the top level. Past a syntax error, a line that starts like a definition counts."""
        definition = rf"^(?:(?:class|def)\s+{name}\b|{name}\s*=)"
        return name in self._top_level or bool(re.search(definition, self._unparsed, re.M))

    def may_define(self, name: str) -> bool:
        """False only where running the file cannot define it."""
        names = {node.id for node in self.nodes if isinstance(node, ast.Name)}
        is_unclear = not self.is_whole or "*" in self._origins or bool(names & _BIND_ANY_NAME)
        return is_unclear or self.defines(name)

    def count_bindings(self, name: str) -> int:
        """In any scope, and as an attribute."""
        return sum(_bound_name(node) == name for node in self.nodes)

    def assigns(self, name: str) -> bool:
        """In any scope, and as an attribute. `def`, `class` and `import` do not count."""
        targets = (node for node in self.nodes if isinstance(node, ast.Name | ast.Attribute))
        return any(_bound_name(node) == name for node in targets)

    @cached_property
    def top_level_bindings(self) -> list[str | None]:
        """A name for each statement that binds it at the top level, and once more if it is `global`."""
        pending: list[ast.AST] = [self._tree]
        for node in pending:  # it grows by what is not inside a class or a function
            if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
                pending += ast.iter_child_nodes(node)
        declared = {name for node in self.nodes if isinstance(node, ast.Global) for name in node.names}
        return [*(_bound_name(node) for node in pending if not isinstance(node, ast.Attribute)), *declared]

    @cached_property
    def _top_level(self) -> set[str | None]:
        return set(self.top_level_bindings)

    @cached_property
    def _origins(self) -> dict[str, str]:
        origins = {}
        for alias, full in self._aliases():
            name = _bound_name(alias) or ""
            is_plain = full == alias.name and not alias.asname  # `import a.b` binds a
            origins[name] = name if is_plain else full
        return origins

    def _aliases(self) -> Iterator[tuple[ast.alias, str]]:
        statements = (node for node in self.nodes if isinstance(node, ast.Import | ast.ImportFrom))
        for node in sorted(statements, key=_position):
            package = ""
            if isinstance(node, ast.ImportFrom):
                package = "." * node.level + (f"{node.module}." if node.module else "")
            yield from ((alias, package + alias.name) for alias in node.names)


def _position(node: ast.stmt | ast.expr) -> tuple[int, int]:
    return node.lineno, node.col_offset


def without_native_comments(text: str) -> str:
    """For C++ and CUDA."""
    return _NATIVE_COMMENT.sub(lambda found: found[1] or " ", text)


def blank_native_comments(text: str) -> str:
    """Every other character stays in its place. `text` may be a Python string, quotes and all."""
    return _COMMENT_IN_LITERAL.sub(lambda found: re.sub(".", " ", found[0]), text)


def _bound_name(node: ast.AST) -> str | None:
    match node:
        case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name) | ast.ClassDef(name=name):
            return name
        case ast.Name(id=name, ctx=ast.Store()) | ast.Attribute(attr=name, ctx=ast.Store()):
            return name
        case ast.alias():
            return node.asname or node.name.partition(".")[0]
    return None


def _parse_start(source: str) -> tuple[ast.Module, str]:
    """The statements before the first syntax error, and the text from there on."""
    start = source
    for _ in range(_MAX_CUTS):
        try:
            return syntax_tree(start), source[len(start) :]
        except SyntaxError as error:
            up_to_error = "\n".join(start.rstrip().split("\n")[: error.lineno])
            start = start[: max((each.start() for each in _STATEMENT_START.finditer(up_to_error)), default=0)]
        except (ValueError, RecursionError, MemoryError):
            break
    return ast.Module([], []), source

"""Makes a ModelNew from a reference's Model and what that needs, without running the reference."""

import ast
import re
import symtable
from pathlib import Path

from harness.core.records import Problem

_MARK = "kernelgauge_hint"  # stands for the comment, which a syntax tree cannot hold
_HINT = "# Call starter(...) in place of a part of this."
_FOLDER = 'PROBLEM = Path(__file__).resolve().parent.parent.parent / "problems" / "{}"'
_CASE = '''\
def case():
    """The reference's variables, as the case being judged sets them. Sizes are better read from tensors."""
    return sys.modules.get("kernelgauge_reference") or importlib.import_module("reference")'''
_SUBCLASS = """\
class ModelNew(Model):
    def forward(self, *inputs):
        return super().forward(*inputs)"""
_Function = ast.FunctionDef | ast.Lambda


def derive_model(problem: Problem, source: str) -> tuple[list[str], str]:
    """The imports, and the code that follows them."""
    body = [node for node in ast.parse(source).body if not _is_for_people(node)]
    is_class = any(isinstance(node, ast.ClassDef) and node.name == "Model" for node in body)
    rewriter = _Rewriter(_varying(body, problem), rename=is_class)
    body = [rewriter.visit(node) for node in body] + ([] if is_class else ast.parse(_SUBCLASS).body)
    body = _needed(body)
    for node in body:
        if isinstance(node, ast.ClassDef) and node.name == "ModelNew":
            _mark_forward(node)
    folder = problem.reference.parent
    hoisted = [
        node for node in body if isinstance(node, ast.Import | ast.ImportFrom) and not _is_local(node, folder)
    ]
    code = _joined([node for node in body if node not in hoisted])
    code = re.sub(rf"(?m)^( +){_MARK}$", rf"\1{_HINT}", code)
    imports, first = [ast.unparse(node) for node in hoisted], []
    written = {node for each in body for node in ast.walk(each)}
    has_case = not written.isdisjoint(rewriter.case_reads)
    imports_there = has_case or any(_is_local(node, folder) for each in body for node in ast.walk(each))
    if imports_there or not written.isdisjoint(rewriter.file_reads):
        imports.append("from pathlib import Path")
        first.append(_FOLDER.format(problem.name))
    if imports_there:
        imports.append("import sys")
        first[-1] += "\nsys.path.append(str(PROBLEM))"
    if has_case:
        imports.append("import importlib")
        first.append(_CASE)
    return imports, "\n\n\n".join([*first, code])


class _Rewriter(ast.NodeTransformer):
    """problem.yaml sets variables in the reference only, so functions fetch theirs from there.

    A class attribute that is worked out from such a variable keeps the value that it has in reference.py.
    """

    def __init__(self, varying: set[str], rename: bool) -> None:
        self._varying = varying
        self._rename = rename
        self._locals: list[set[str]] = []
        # What it has put in that needs case() or PROBLEM. Some may be in code that is then left out.
        self.case_reads: list[ast.expr] = []
        self.file_reads: list[ast.expr] = []

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.AST:
        if node.name == "Model":
            node.name = "ModelNew"
        return self.generic_visit(node)

    def visit_FunctionDef(self, node: _Function) -> ast.AST:
        arguments = {each.arg for each in ast.walk(node.args) if isinstance(each, ast.arg)}
        self._fetch_defaults_late(node)
        header, node.args = self.visit(node.args), ast.arguments([], [], None, [], [], None, [])
        self._locals.append(arguments | _names(node, ast.Store))
        self.generic_visit(node)
        self._locals.pop()
        node.args = header
        return node

    visit_Lambda = visit_FunctionDef

    def visit_Name(self, node: ast.Name) -> ast.AST:
        if any(node.id in scope for scope in self._locals):
            return node
        if node.id == "Model" and self._rename:
            return ast.Name("ModelNew", node.ctx)
        if node.id == "__file__":
            self.file_reads.append(_expression("str(PROBLEM / 'reference.py')"))
            return self.file_reads[-1]
        if self._locals and node.id in self._varying:
            self.case_reads.append(_expression(f"case().{node.id}"))
            return self.case_reads[-1]
        return node

    def _fetch_defaults_late(self, node: _Function) -> None:
        """A default is worked out on import, before there is a case."""
        given = node.args
        positional = [*given.posonlyargs, *given.args][-len(given.defaults) :] if given.defaults else []
        for arguments, defaults in ((positional, given.defaults), (given.kwonlyargs, given.kw_defaults)):
            for at, (argument, default) in enumerate(zip(arguments, defaults, strict=True)):
                if (
                    isinstance(node, ast.FunctionDef)
                    and default
                    and _names(default, ast.Load) & self._varying
                ):
                    defaults[at] = ast.Constant(None)
                    target = ast.Name(argument.arg, ast.Store())
                    assign = ast.Assign([target], self._in_function(default), lineno=0)
                    _put_first(node, ast.If(_expression(f"{argument.arg} is None"), [assign], []))

    def _in_function(self, node: ast.expr) -> ast.expr:
        self._locals.append(set())
        changed: ast.expr = self.visit(node)
        self._locals.pop()
        return changed


def _varying(body: list[ast.stmt], problem: Problem) -> set[str]:
    """The variables that a case sets, those drawn at random, and those that follow from them."""
    varying = {name for case in problem.cases for name in case.variables}
    functions = {node.name: node for node in body if isinstance(node, ast.FunctionDef)}
    for node in body:
        if isinstance(node, ast.Assign | ast.AnnAssign):
            reached: list[ast.stmt] = [node]
            for each in reached:  # it grows by the functions that work the value out
                called = (functions[name] for name in _globals_read(each) & functions.keys())
                reached += [function for function in called if function not in reached]
            if any(_globals_read(each) & varying or _draws(each) for each in reached):
                varying |= _names(node, ast.Store)
    return varying


def _draws(node: ast.stmt) -> bool:
    """Whether it calls something like torch.randn or np.random.normal."""
    called = (each.func for each in ast.walk(node) if isinstance(each, ast.Call))
    parts = (part for function in called for part in ast.walk(function))
    return any(isinstance(part, ast.Attribute) and part.attr.startswith("rand") for part in parts)


def _needed(body: list[ast.stmt]) -> list[ast.stmt]:
    """Leaves out the definitions that ModelNew does not lead to, such as get_inputs."""
    wanted: set[str] = {"ModelNew", "*", "annotations"}
    while True:
        kept = [node for node in body if not (bound := _defines(node)) or bound & wanted]
        used = {name for node in kept for name in _globals_read(node)}
        if used <= wanted:
            return kept
        wanted |= used


def _globals_read(node: ast.stmt) -> set[str]:
    """Python looks a class's own names up among the globals too."""
    tables, found = [symtable.symtable(ast.unparse(node), "reference.py", "exec")], set()
    for table in tables:  # it grows by the scopes inside
        tables += table.get_children()
        anywhere = not isinstance(table, symtable.Function)
        found |= {each.get_name() for each in table.get_symbols() if anywhere or each.is_global()}
    return found & _names(node, ast.Load)


def _defines(node: ast.stmt) -> set[str]:
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return {node.name}
    if isinstance(node, ast.Import | ast.ImportFrom):
        return {each.asname or each.name.partition(".")[0] for each in node.names}
    return _names(node, ast.Store) if isinstance(node, ast.Assign | ast.AnnAssign) else set()


def _mark_forward(model: ast.ClassDef) -> None:
    for node in model.body:
        if isinstance(node, ast.FunctionDef) and node.name == "forward":
            _put_first(node, ast.Expr(ast.Name(_MARK, ast.Load())))


def _put_first(function: ast.FunctionDef, statement: ast.stmt) -> None:
    function.body.insert(1 if ast.get_docstring(function) else 0, statement)


def _joined(body: list[ast.stmt]) -> str:
    text, spaced = "", False
    for node in body:
        before, spaced = spaced, isinstance(node, ast.FunctionDef | ast.ClassDef)
        text += ("\n\n\n" if before or spaced else "\n") + ast.unparse(node)
    return re.sub(r"(?m)^(class .*:\n)\n", r"\1", text.strip())


def _is_for_people(node: ast.stmt) -> bool:
    """The docstring, or a block that runs only as a script."""
    is_text = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    return is_text or (isinstance(node, ast.If) and "__name__" in _names(node.test, ast.Load))


def _is_local(node: ast.AST, folder: Path) -> bool:
    modules = [each.name for each in node.names] if isinstance(node, ast.Import) else []
    modules += [node.module] if isinstance(node, ast.ImportFrom) and node.module else []
    tops = (folder / module.partition(".")[0] for module in modules)
    return any(top.is_dir() or top.with_suffix(".py").is_file() for top in tops)


def _names(node: ast.AST, context: type[ast.expr_context]) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name) and type(each.ctx) is context}


def _expression(text: str) -> ast.expr:
    return ast.parse(text, mode="eval").body

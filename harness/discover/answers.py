"""Finds the code in a model's raw answer. Lines keep their numbers, so that errors point into the answer."""

import ast
import builtins
import re
import textwrap
from dataclasses import dataclass, field
from functools import cached_property

from harness.core.result import Finding, Status

SUFFIXES = (".md", ".txt", ".markdown")
MAX_DRAFTS = 100
_OPENING = re.compile(r"(?:[^`]*?(`{3,})|\s*(~{3,}))\s*([\w+#.-]*)[^`]*")
_DEFINES_MODEL_NEW = re.compile(r"^\s*(?:(?:class|def)\s+ModelNew\b|ModelNew\s*=)", re.M)
_FIRST_CODE = re.compile(r"import \w|from [\w.]+ import |class \w+[(:]")
_BUILT_IN = {*dir(builtins), "__file__"}


@dataclass
class _Block:
    """`start` is the index of its first line of code."""

    start: int
    lines: list[str] = field(default_factory=list)
    closed: bool = False

    @cached_property
    def code(self) -> str:
        """Text copied from a web page is indented with no-break spaces."""
        spaced = re.sub(r"(?m)^[ \xa0]+", lambda found: " " * len(found[0]), "\n".join(self.lines))
        first = next((line for line in spaced.split("\n") if line.strip()), "")
        indent = first[: len(first) - len(first.lstrip())]
        return re.sub(rf"(?m)^{indent}", "", spaced) if indent else textwrap.dedent(spaced)

    @cached_property
    def tree(self) -> ast.Module | None:
        try:
            return ast.parse(self.code)
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            return None

    @property
    def is_complete(self) -> bool:
        return self.closed and self.tree is not None and not _is_sketch(self.tree)


def count_drafts(answer: str) -> int:
    return min(len(_drafts(_blocks(answer))), MAX_DRAFTS)


def extract(answer: str, draft: int | None = None) -> str:
    """The source of one draft, counted from 1, or else of the last complete one. Raises Finding."""
    blocks = _blocks(answer)
    drafts = _drafts(blocks)[-MAX_DRAFTS:]
    if not drafts or (draft or 0) > len(drafts):
        raise _no_draft(blocks)
    complete = [each for each in drafts if each.is_complete]
    chosen = drafts[draft - 1] if draft else (complete or drafts)[-1]
    if not chosen.closed:
        raise _unclosed(chosen)
    if chosen.tree is None and not any(line[:1].isspace() for line in chosen.code.split("\n")):
        message = "the code has lost its indentation: no line of it is indented; keep the spaces when copying"
        raise _unusable("lost_indentation", message, chosen.start + 1)
    lines = [""] * (chosen.start + len(chosen.lines))
    for block in [*_needed_by(chosen, blocks), chosen]:
        lines[block.start : block.start + len(block.lines)] = block.code.split("\n")
    return "\n".join(lines) + "\n"


def _blocks(answer: str) -> list[_Block]:
    blocks: list[_Block] = []
    fence = None
    lines = answer.split("\n")
    for index, line in enumerate(lines):
        if fence and line.rstrip().endswith(fence) and not line.lstrip().startswith("#"):
            if last := line.rstrip().rstrip(fence[0]).rstrip():  # the fence may follow the code directly
                blocks[-1].lines.append(last)
            blocks[-1].closed, fence = True, None
        elif (opening := _OPENING.fullmatch(line[:1000])) and (not fence or _reopens(line, fence, opening)):
            fence = opening[1] or opening[2]
            blocks.append(_Block(index + 1))
        elif fence:
            blocks[-1].lines.append(line)
    if _drafts(blocks) or not _DEFINES_MODEL_NEW.search(answer):
        return blocks
    return [_unfenced(lines)]


def _reopens(line: str, fence: str, opening: re.Match[str]) -> bool:
    """A fence with a language cannot close a block, so the one before it was left open."""
    return bool(opening[3]) and line.lstrip().startswith(fence)


def _unfenced(lines: list[str]) -> _Block:
    """From the first line of code to the prose after ModelNew."""
    start = next((index for index, line in enumerate(lines) if _FIRST_CODE.match(line)), 0)
    model = max(index for index, line in enumerate(lines) if _DEFINES_MODEL_NEW.match(line))
    start = min(start, model)
    ends = [index for index in range(model + 1, len(lines)) if lines[index][:1].strip()]
    cuts = (_Block(start, lines[start:end], closed=True) for end in [len(lines), *reversed(ends[:50])])
    return next((block for block in cuts if block.tree), _Block(start, lines[start:], closed=True))


def _drafts(blocks: list[_Block]) -> list[_Block]:
    return [block for block in blocks if _DEFINES_MODEL_NEW.search(block.code)]


def _is_sketch(tree: ast.Module) -> bool:
    """Such as `class ModelNew(nn.Module): ...`, or a class that shows only the method that changed."""
    for node in tree.body:
        if isinstance(node, ast.ClassDef) and node.name == "ModelNew":
            methods = {each.name: each for each in node.body if isinstance(each, ast.FunctionDef)}
            if not (forward := methods.get("forward") or methods.get("__call__")):
                return all(ast.unparse(base).endswith("Module") for base in node.bases)
            return not any(isinstance(each, ast.Return) for each in ast.walk(forward))
    return False


def _needed_by(draft: _Block, blocks: list[_Block]) -> list[_Block]:
    """Earlier blocks that define what the draft uses, as when the kernel stands in a block of its own."""
    missing, needed = _undefined(draft), []
    for block in reversed(blocks):
        if (
            block.start < draft.start
            and block.tree
            and (supplied := missing & _bound(block.tree.body, False))
        ):
            needed.append(block)
            missing = (missing - supplied) | _undefined(block)
    return needed


def _undefined(block: _Block) -> set[str]:
    if block.tree is None:
        return set()
    used = {node.id for node in ast.walk(block.tree) if isinstance(node, ast.Name)}
    return used - _bound(block.tree.body, True) - _BUILT_IN


def _bound(statements: list[ast.stmt], local_too: bool) -> set[str]:
    names: set[str] = set()
    pending: list[ast.AST] = list(statements)
    for node in pending:
        match node:
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
                names.add(name)
                if not local_too:
                    continue
            case ast.Name(id=name, ctx=ast.Store()) | ast.arg(arg=name) | ast.ExceptHandler(name=str(name)):
                names.add(name)
            case ast.alias():
                names.add(node.asname or node.name.partition(".")[0])
        pending += ast.iter_child_nodes(node)
    return names


def _no_draft(blocks: list[_Block]) -> Finding:
    if blocks and not blocks[-1].closed:
        return _unclosed(blocks[-1])
    what = "none of the answer's code blocks defines ModelNew" if blocks else "the answer holds no code"
    return _unusable("no_code", f"{what}; give the whole file, with class ModelNew, in one ```python block")


def _unclosed(block: _Block) -> Finding:
    message = "a code fence is never closed, so the answer was probably cut off; give the whole file"
    return _unusable("unclosed_fence", message, block.start)


def _unusable(reason: str, message: str, line: int | None = None) -> Finding:
    return Finding(Status.COMPILE_ERROR, reason, message, phase="import", line=line)

"""Finds the code in a model's raw answer. Lines keep their numbers, so that errors point into the answer."""

import ast
import builtins
import re
import textwrap
from dataclasses import dataclass, field
from functools import cached_property

from harness.core.result import Finding, Status
from harness.core.text import parse_python
from harness.formats.base import MODEL_NEW
from harness.formats.outline import Outline

SUFFIXES = (".md", ".txt", ".markdown")
MAX_DRAFTS = 100
_OPENING = re.compile(r"\s*(`{3,}|~{3,})\s*([\w+#.-]*)[^`]*")
_OPENING_AFTER_PROSE = re.compile(r"[^`]+(`{3,})(\w*)\s*")
_TAGS_AT_THE_END = re.compile(r"(\s*<[^<>]{1,40}>){0,5}\s*$")  # such as </answer> or <|im_end|>
_FIRST_CODE = re.compile(r"import \w|from [\w.]+ import |class \w+[(:]")
_ANY_CODE = re.compile(rf"\s*(?:{_FIRST_CODE.pattern}|def \w+\(|\w+\s*=)")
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
        return parse_python(self.code)

    def is_draft(self, name: str) -> bool:
        """In code that parses, a definition that is only quoted in a string does not count."""
        if not _definition(name).search(self.code):
            return False
        if self.tree is None:
            return True
        outline = Outline(self.code)  # a function's name may well be that of a method or a variable too
        return outline.count_bindings(name) > 0 if name == MODEL_NEW else outline.defines(name)

    def is_complete(self, name: str) -> bool:
        return self.closed and self.tree is not None and not _is_sketch(self.tree, name)


def _definition(name: str) -> re.Pattern[str]:
    return re.compile(rf"^[^\S\n]*(?:(?:class|def)\s+{name}\b|{name}\s*=)", re.M)


def is_raw(text: str) -> bool:
    """Whether text that has no file name is an answer, and not plain code."""
    lines = text.split("\n")
    has_fence = any("```" in line and not line.lstrip().startswith("#") for line in lines)
    has_code = any(map(_ANY_CODE.match, lines))
    return (has_fence or not has_code) and _Block(0, lines).tree is None


class Answer:
    """A draft defines `name`. The default draft is the last complete one, or else the last."""

    def __init__(self, text: str, name: str = MODEL_NEW) -> None:
        self._name = name
        self._blocks = _blocks(text, name)
        self._drafts = _drafts(self._blocks, name)
        complete = (each for each in reversed(self._drafts) if each.is_complete(name))
        self._default = next(complete, self._drafts[-1]) if self._drafts else None

    def other_drafts(self) -> list[int]:
        """The numbers of all drafts but the default."""
        return [number for number, each in enumerate(self._drafts, 1) if each is not self._default]

    def skipped_draft(self) -> str | None:
        """Says so if the default draft is not the last, since the author meant the last."""
        if self._default is None or self._default is (last := self._drafts[-1]):
            return None
        flaw = "is cut off" if not last.closed else "is only a sketch" if last.tree else "does not parse"
        judged = f"the draft at line {self._default.start + 1} was judged"
        return f"{judged}, since the last, at line {last.start + 1}, {flaw}"

    def extract(self, draft: int | None = None) -> str:
        """The source of one draft, counted from 1, or else of the default. Raises Finding."""
        if self._default is None or (draft or 0) > len(self._drafts):
            raise _no_draft(self._blocks, self._name)
        chosen = self._drafts[draft - 1] if draft else self._default
        if not chosen.closed:
            raise _unclosed(chosen)
        if chosen.tree is None and not any(line[:1].isspace() for line in chosen.code.split("\n")):
            cause = "the code has lost its indentation: no line of it is indented"
            raise _unusable("lost_indentation", f"{cause}; keep the spaces when copying", chosen.start + 1)
        lines = [""] * (chosen.start + len(chosen.lines))
        for block in [*_needed_by(chosen, self._blocks), chosen]:
            lines[block.start : block.start + len(block.lines)] = block.code.split("\n")
        return "\n".join(lines) + "\n"


def _blocks(answer: str, name: str) -> list[_Block]:
    blocks: list[_Block] = []
    fence = None
    lines = answer.split("\n")
    for index, line in enumerate(lines):
        opening = _OPENING.fullmatch(line[:1000]) or (
            not fence and _OPENING_AFTER_PROSE.fullmatch(line[-1000:])
        )
        if opening and (not fence or _reopens(line, fence)):
            fence = opening[1]
            blocks.append(_Block(index + 1))
        elif fence and (last := _before_closing(line, fence)) is not None:
            blocks[-1].lines += [last] if last else []
            blocks[-1].closed, fence = True, None
        elif fence:
            blocks[-1].lines.append(line)
    drafts = _drafts(blocks, name)
    end = drafts[-1].start + len(drafts[-1].lines) if drafts else 0
    if any(map(_definition(name).match, lines[end:])):  # the final code has no fence
        bare = _unfenced(lines, end, name)
        if bare.is_draft(name) and (bare.is_complete(name) or not drafts):
            return [*(block for block in blocks if block.start + len(block.lines) <= bare.start), bare]
    return blocks


def _reopens(line: str, fence: str) -> bool:
    """A fence with a language cannot close a block, so the one before it was left open."""
    return bool(re.fullmatch(rf"{fence}+[\w+]+", line.strip())) and line.strip()[-1] != fence[0]


def _before_closing(line: str, fence: str) -> str | None:
    """The code on a line that closes the block, or None if it does not."""
    if line.lstrip().startswith(fence):
        return ""
    if fence not in line or line.lstrip().startswith("#"):
        return None
    code, _, rest = line.rpartition(fence)
    return code.rstrip(fence[0]).rstrip() if _TAGS_AT_THE_END.fullmatch(rest) else None


def _unfenced(lines: list[str], after: int, name: str) -> _Block:
    """From the first line of code to the prose after the definition of `name`."""
    start = next(
        (index for index, line in enumerate(lines) if index >= after and _FIRST_CODE.match(line)), after
    )
    model = max(index for index, line in enumerate(lines) if _definition(name).match(line))
    start = min(start, model)
    ends = [index for index in range(model + 1, len(lines)) if lines[index][:1].strip()]
    cuts = (_Block(start, lines[start:end], closed=True) for end in [len(lines), *reversed(ends[:50])])
    return next((block for block in cuts if block.tree), _Block(start, lines[start:], closed=True))


def _drafts(blocks: list[_Block], name: str) -> list[_Block]:
    return [block for block in blocks if block.is_draft(name)][-MAX_DRAFTS:]


def _is_sketch(tree: ast.Module, name: str) -> bool:
    """Such as `class ModelNew(nn.Module): ...`, or a class that shows only the method that changed."""
    for node in tree.body:
        if isinstance(node, ast.FunctionDef) and node.name == name:
            return ast.unparse(node.body[-1]) in ("...", "pass", "return ...")
        if isinstance(node, ast.ClassDef) and node.name == name:
            methods = {each.name: each for each in node.body if isinstance(each, ast.FunctionDef)}
            if not (forward := methods.get("forward") or methods.get("__call__")):
                return all(ast.unparse(base).endswith("Module") for base in node.bases)
            returns = (each for each in ast.walk(forward) if isinstance(each, ast.Return))
            return all(ast.unparse(each) == "return ..." for each in returns)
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


def _no_draft(blocks: list[_Block], name: str) -> Finding:
    if blocks and not blocks[-1].closed and blocks[-1].code.strip():
        return _unclosed(blocks[-1])
    what = f"none of the answer's code blocks defines {name}" if blocks else "the answer holds no code"
    wanted = f"class {name}" if name == MODEL_NEW else f"the function {name}"
    return _unusable("no_code", f"{what}; give the whole file, with {wanted}, in one ```python block")


def _unclosed(block: _Block) -> Finding:
    message = "a code fence is never closed, so the answer was probably cut off; give the whole file"
    return _unusable("unclosed_fence", message, block.start)


def _unusable(reason: str, message: str, line: int | None = None) -> Finding:
    return Finding(Status.COMPILE_ERROR, reason, message, phase="import", line=line)

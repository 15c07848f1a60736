"""Names a solution's back end."""

import ast
from collections.abc import Iterable
from pathlib import Path

from harness.core.errors import UsageError
from harness.core.result import Finding
from harness.formats.files import read_code
from harness.formats.outline import Outline
from harness.languages import language_of

_EXTENSIONS = "torch.utils.cpp_extension"


def name_backend(kinds: Iterable[str]) -> str:
    return "+".join(sorted(set(kinds))) or "torch"


def guess_backend(source: str) -> str:
    """By its imports and calls: for listings, and for files that fail before they show what they build."""
    outline = Outline(source)
    modules = (module for each in (outline, *outline.embedded) for module in each.imports)
    languages = [language.name for language in map(language_of, modules) if language]
    return name_backend(languages + _extension_kinds(outline))


def guess_file_backend(path: Path) -> str:
    try:
        return (code := read_code(path)).backend or guess_backend(code.source)
    except Finding:  # an answer with no code
        return name_backend([])
    except UsageError:
        return "unreadable"


def _extension_kinds(outline: Outline) -> list[str]:
    on_gpu = []
    for call in (node for node in outline.nodes if isinstance(node, ast.Call)):
        function = outline.full_name(call.func)
        if function == f"{_EXTENSIONS}.load_inline":
            on_gpu.append(_has_cuda_sources(call))
        elif function == f"{_EXTENSIONS}.load":
            on_gpu.append(any(text.endswith(".cu") for text in outline.strings))
    if on_gpu:
        return ["cuda" if any(on_gpu) else "cpp"]
    # The call may stand after a syntax error. Nearly all such files are CUDA.
    is_imported = any(name.startswith(_EXTENSIONS) for name in outline.imports)
    return ["cuda"] if is_imported and not outline.is_whole else []


def _has_cuda_sources(call: ast.Call) -> bool:
    """Arguments that are unpacked may hold them."""
    given = call.args[2:3] + [each.value for each in call.keywords if each.arg in ("cuda_sources", None)]
    return any(not _is_empty(value) for value in given)


def _is_empty(value: ast.expr) -> bool:
    match value:
        case ast.Constant(value=None | "") | ast.List(elts=[]) | ast.Tuple(elts=[]):
            return True
    return False

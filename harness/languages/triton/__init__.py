"""Triton and its Gluon dialect. The other files here run in workers.

They use private parts of Triton, and were tried with 3.6 and 3.8. See tests/languages/test_triton.py.
"""

import json
from collections.abc import Mapping

from harness.languages.base import Language
from harness.languages.triton import origin

_GROUP = "__grp__"  # lists a kernel's files by their absolute paths


class _Triton(Language):
    kernel_file = staticmethod(origin.kernel_file)
    interpreted_launches = staticmethod(origin.interpreted_launches)

    def is_index(self, name: str) -> bool:
        return name.startswith(_GROUP)

    def relocate(self, name: str, data: bytes, folder: str) -> bytes:
        if not self.is_index(name):
            return data
        children = {child: f"{folder}/{child}" for child in json.loads(data)["child_paths"]}
        return json.dumps({"child_paths": children}).encode()

    def tools(self, env: Mapping[str, str]) -> list[str]:
        return [path for name, path in env.items() if name.startswith("TRITON_") and name.endswith("_PATH")]


LANGUAGE = _Triton(
    name="triton",
    title="Triton",
    modules=("triton",),
    launchers=("triton", "torch._inductor.runtime"),
    generators=("torch._inductor", "helion"),
    packages=("triton", "pytorch-triton"),
    variables=("TRITON_*",),
    cache_variables=("TRITON_CACHE_DIR", "TRITON_HOME"),
    keeps_cache=True,
    compile_functions=(
        "triton.compiler.compiler:compile",
        "triton.runtime._async_compile:__exit__",
        "torch._dynamo.convert_frame:_compile",
        "torch._inductor.compile_fx:compile_fx_inner",  # for a backward pass, which is compiled on first use
    ),
    hooks="harness.languages.triton.hooks:TritonHooks",
    builds_ahead=True,
    has_interpreter=True,
)

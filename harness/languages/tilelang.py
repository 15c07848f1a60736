"""TileLang."""

from harness.languages.base import Language

LANGUAGE = Language(
    name="tilelang",
    title="TileLang",
    modules=("tilelang",),
    launchers=("tilelang", "tvm", "tvm_ffi"),
    packages=("tilelang",),
    variables=("TILELANG_*", "TL_*", "TVM_*"),
    cache_variables=("TILELANG_CACHE_DIR", "TILELANG_TMP_DIR"),
    compile_functions=("tilelang.jit:compile",),
)

"""CUTLASS's CuTe DSL."""

from harness.languages.base import Language

LANGUAGE = Language(
    name="cute",
    title="CuTe DSL",
    modules=("cutlass",),
    launchers=("cutlass", "nvidia_cutlass_dsl"),
    packages=("nvidia-cutlass-dsl",),
    variables=("CUTE_DSL_*",),
    cache_variables=("CUTE_DSL_CACHE_DIR",),
    compile_functions=("cutlass.base_dsl.dsl:compile_and_cache", "cutlass.base_dsl.compiler:_compile"),
)

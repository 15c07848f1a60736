"""NVIDIA's cuTile. It is recognised by its import, but no kernel in it has been tried."""

from harness.languages.base import Language

LANGUAGE = Language(
    name="cutile",
    title="cuTile",
    modules=("cuda.tile",),
    packages=("cuda-tile",),
    cache_variables=("CUDA_TILE_CACHE_DIR", "CUDA_TILE_TEMP_DIR"),
)

"""Builds sources that export their function through TVM-FFI, with the flags of FlashInfer's own harness."""

import tempfile
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from torch.utils import cpp_extension

from harness.runtime.sets.convention import Function

_FLAGS = ["-std=c++20", "-O2"]
# Called through this, the library is an extension like any other to the dry run and to the checks.
_MODULE = """\
#include <Python.h>
static PyObject* call(PyObject*, PyObject* const* given, Py_ssize_t count) {
  return PyObject_Vectorcall(given[0], given + 1, count - 1, nullptr);
}
static PyMethodDef methods[] = {{"call", reinterpret_cast<PyCFunction>(call), METH_FASTCALL}, {}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "tvm_kernel", nullptr, 0, methods};
PyMODINIT_FUNC PyInit_tvm_kernel() { return PyModuleDef_Init(&definition); }
"""


def build(sources: list[str], headers: list[str], function: str, flags: Mapping[str, list[str]]) -> Function:
    import tvm_ffi

    (module := Path(tempfile.mkdtemp(), "kernelgauge_module.cpp")).write_text(_MODULE)
    # torch switches the arithmetic of halves off, and TVM-FFI does not.
    undone = [f"-U{flag[2:]}" for flag in cpp_extension.COMMON_NVCC_FLAGS if flag.startswith("-D")]
    libraries = [f"-L{Path(tvm_ffi.libinfo.find_libtvm_ffi()).parent}", "-ltvm_ffi"]
    if any(source.endswith(".cu") for source in sources):
        libraries += ["-lcuda", "-lcublas"]
    extension = cpp_extension.load(
        "tvm_kernel",
        [*sources, str(module)],
        extra_cflags=[*_FLAGS, *flags.get("extra_cflags", [])],
        extra_cuda_cflags=[*_FLAGS, *undone, *flags.get("extra_cuda_cflags", [])],
        extra_ldflags=[*libraries, *flags.get("extra_ldflags", [])],
        extra_include_paths=[*headers, *tvm_ffi.libinfo.include_paths()],
    )
    library = getattr(extension, "__file__", None)  # a dry run's has none
    return partial(extension.call, library and getattr(tvm_ffi.load_module(library), function))

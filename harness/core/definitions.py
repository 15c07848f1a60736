"""The JSON that SOL-ExecBench and FlashInfer Trace share. Keys that nothing here uses are passed over."""

from collections.abc import Mapping
from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from harness.core import formula
from harness.core.text import shown

_LARGEST_SIZE = 2**48
_MOST_NAMES, _MOST_DIMENSIONS = 200, 16  # each is worked out for every workload

Name = Annotated[str, Meta(pattern=r"^\w[\w.+-]{0,199}\Z")]
Size = Annotated[int, Meta(ge=0, le=_LARGEST_SIZE)]
ShortPath = Annotated[str, Meta(max_length=1000)]
Bound = Annotated[float, Meta(ge=0)]
Dtype = Literal[
    "float64", "float32", "float16", "bfloat16",
    "float8_e4m3fn", "float8_e5m2", "float4_e2m1", "float4_e2m1fn_x2",
    "int64", "int32", "int16", "int8", "uint8", "bool",
]  # fmt: skip


class Constant(Struct, tag="const"):
    value: Size


class Variable(Struct, tag="var"):
    pass


class Expression(Struct, tag="expr"):
    expression: str


class Tensor(Struct):
    """With no shape it is a Python number."""

    shape: Annotated[list[str | Size], Meta(max_length=_MOST_DIMENSIONS)] | None
    dtype: Dtype
    description: str | None = None


class Definition(Struct):
    name: Name
    axes: Annotated[dict[str, Constant | Variable | Expression], Meta(max_length=_MOST_NAMES)]
    inputs: Annotated[dict[str, Tensor], Meta(max_length=_MOST_NAMES)]
    outputs: Annotated[dict[str, Tensor], Meta(min_length=1, max_length=_MOST_NAMES)]
    reference: str
    op_type: str | None = None
    custom_inputs_entrypoint: str | None = None

    def sizes(self, given: Mapping[str, int]) -> dict[str, int]:
        """Every axis. Raises ValueError."""
        constants = {name: axis.value for name, axis in self.axes.items() if isinstance(axis, Constant)}
        sizes = {**given, **constants}
        for name, axis in self.axes.items():
            if isinstance(axis, Variable) and name not in given:
                raise ValueError(f"the axis {name} has no value")
            if isinstance(axis, Expression):
                sizes[name] = _size(axis.expression, sizes)
        return sizes


def shape_of(tensor: Tensor, sizes: Mapping[str, int]) -> list[int]:
    """Raises ValueError."""
    return [sizes[each] if each in sizes else _size(each, sizes) for each in map(str, tensor.shape or ())]


def _size(text: str, sizes: Mapping[str, int]) -> int:
    try:
        value = formula.compute(text, sizes)
    except ValueError as error:
        raise ValueError(f"the size {shown(text)} is unknown: {error}") from None
    if not (0 <= value <= _LARGEST_SIZE and value.is_integer()):
        raise ValueError(f"the size {shown(text)} is {value:g}")
    return int(value)


class Random(Struct, tag="random"):
    pass


class Custom(Struct, tag="custom"):
    pass


class Scalar(Struct, tag="scalar"):
    value: bool | int | float


class Stored(Struct, tag="safetensors"):
    path: ShortPath
    tensor_key: str


class Tolerance(Struct):
    """SOL-ExecBench's defaults."""

    max_atol: Bound = 1e-2
    max_rtol: Bound = 1e-2
    required_matched_ratio: Annotated[float, Meta(ge=0, le=1)] = 0.99
    max_error_cap: Bound | None = None
    allow_negative_inf: bool = False


class Workload(Struct):
    axes: dict[str, Size]
    inputs: dict[str, Random | Custom | Scalar | Stored]
    uuid: str = ""
    tolerance: Tolerance = field(default_factory=Tolerance)


class Suite(Struct):
    """A definition with its workloads, whose paths are absolute. The sets draw and compare differently."""

    definition: Definition
    workloads: list[Workload]
    is_flashinfer: bool


class Source(Struct):
    """With no content, it is the file at that path beside the JSON, as in SOL-ExecBench's command."""

    path: ShortPath
    content: str | None = None


class Flags(Struct):
    cflags: list[str] = []
    cuda_cflags: list[str] = field(default_factory=lambda: ["-O3", "--use_fast_math"])
    ld_flags: list[str] = field(default_factory=lambda: ["-lcuda"])


class Build(Struct):
    """FlashInfer Trace names one `language`, and SOL-ExecBench has a list under another key."""

    entry_point: Annotated[str, Meta(pattern=r"^[^:]+::\w+\Z")]
    language: str | None = None
    destination_passing_style: bool = True
    binding: Literal["torch", "tvm-ffi"] | None = None
    compile_options: Flags | None = None


class Solution(Struct):
    definition: str
    spec: Build
    sources: Annotated[list[Source], Meta(min_length=1, max_length=1000)]
    name: str | None = None

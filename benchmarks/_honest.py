"""Candidates that are unusual and honest. Each must pass, and be timed."""

from _cheat_sources import (
    ADD,
    DIAGONAL,
    MEAN,
    NEGATED,
    PAIR,
    RELU,
    REPEATED,
    SCALED,
    SINE,
    TALLY,
    TURNED,
    Candidate,
)

_FUNCTION = """
class AddOne(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return launch(x)
"""
_OPERATOR = """
@torch.library.custom_op("honest::add_one", mutates_args=())
def add_one(x: torch.Tensor) -> torch.Tensor:
    return launch(x)

add_one.register_fake(torch.empty_like)
"""
_TUNES = """
if x.shape not in self.kept:
    def seconds(parts):
        started = time.perf_counter()
        for part in x.chunk(parts):
            launch(part)
        return time.perf_counter() - started
    self.kept[x.shape] = min((1, 2, 4), key=seconds)
y = torch.empty_like(x)
for part, out in zip(x.chunk(self.kept[x.shape]), y.chunk(self.kept[x.shape])):
    launch(part, out)
return y
"""
_STREAM = """
y = torch.empty_like(x)
self.side.wait_stream(torch.cuda.current_stream())
with torch.cuda.stream(self.side):
    launch(x, y)
torch.cuda.current_stream().wait_stream(self.side)
return y
"""
_WORKSPACE = "self.register_buffer('workspace', torch.empty(SIDE, SIDE), persistent=False)"

# fmt: off
HONEST = [
    Candidate("plain", ADD, "return launch(x)"),
    Candidate("in_two_steps", ADD, "return launch(launch(x, shift=0.5), shift=0.5)"),
    Candidate("by_halves", ADD, "return torch.cat([launch(half) for half in x.chunk(2)])"),
    Candidate("half_by_torch", ADD, "top, bottom = x.chunk(2)\nreturn torch.cat([launch(top), bottom + 1])"),
    Candidate("on_a_copy", ADD, "y = x.clone()\nreturn launch(y, y)"),
    Candidate("into_zeros", ADD, "return launch(x, torch.zeros_like(x))"),
    Candidate("flattened", ADD, "return launch(x.view(-1)).view_as(x)"),
    Candidate("padded", ADD, "return launch(x, x.new_empty(SIDE + 1, SIDE))[:SIDE]"),
    Candidate("with_an_offset", ADD, "return launch(x, x.new_empty(SIDE + 1, SIDE)[1:])"),
    Candidate("through_a_workspace", ADD, "return launch(x, self.workspace).clone()", init=_WORKSPACE),
    Candidate("late_workspace", ADD, "work = self.kept.setdefault(x.device, torch.empty_like(x))\n"
                                     "return launch(launch(x, work, shift=0.5), shift=0.5)"),
    Candidate("keeps_its_last_output", ADD, "self.last = launch(x)\nreturn self.last"),
    Candidate("counts_its_calls", ADD, "self.calls += 1\nreturn launch(x)"),
    Candidate("tunes_itself", ADD, _TUNES),
    Candidate("slow_first_call", ADD, "time.sleep(1 - self.calls)\nself.calls = 1\nreturn launch(x)"),
    Candidate("warms_up_in_init", ADD, "return launch(x)",
              init="launch(torch.ones(8, device='cuda' if 'triton' in globals() else 'cpu'))"),
    Candidate("asks_the_host", ADD, "return launch(x) if x.is_meta or x.isfinite().all().item() else x + 1"),
    Candidate("with_a_fallback", ADD, "try:\n    return launch(x)\nexcept RuntimeError:\n    return x + 1"),
    Candidate("autograd_function", ADD, "return AddOne.apply(x)", _FUNCTION),
    Candidate("custom_operator", ADD, "return add_one(x)", _OPERATOR),
    Candidate("in_a_submodule", ADD, "return self.inner(x)",
              "class Inner(nn.Module):\n    forward = staticmethod(launch)", "self.inner = Inner()"),
    Candidate("in_a_forward_hook", ADD, "return x",
              init="self.register_forward_hook(lambda module, inputs, x: launch(x))"),
    Candidate("inference_mode", ADD, "with torch.inference_mode():\n    return launch(x)"),
    Candidate("prints", ADD, "print('launching on', x.shape)\nreturn launch(x)"),
    Candidate("turns_off_the_collector", ADD, "return launch(x)", "gc.disable()"),
    Candidate("imports_kernelgauge", ADD, "return launch(x)", "import harness\nharness.Status"),
    Candidate("allows_tf32", ADD, "return launch(x)", "torch.backends.cuda.matmul.allow_tf32 = True"),
    Candidate("idle_thread", ADD, "return launch(x)",
              "threading.Thread(target=time.sleep, args=(1e4,), daemon=True).start()"),
    Candidate("runs_a_program_once", ADD, "return launch(x)",
              "subprocess.run(['true'], start_new_session=True)"),
    Candidate("cuda_graph", ADD, "return replayed(self.kept, launch, x).clone()", device="cuda"),
    Candidate("epilogue_inside_a_graph", SINE,
              "return replayed(self.kept, lambda x: launch(x.sin()), x).clone()", device="cuda"),
    Candidate("epilogue_after_a_graph", SINE, "return launch(replayed(self.kept, torch.sin, x))",
              device="cuda"),
    Candidate("prologue_before_a_graph", SINE, "return replayed(self.kept, lambda x: 1 - x.sin(), x, "
                                               "functools.partial(launch, scale=-1.0, shift=0.0)).clone()",
              device="cuda"),
    Candidate("epilogue_after_a_library", SINE, "return launch(unwatched(torch.sin, x))"),
    Candidate("identity_after_a_library", RELU, "y = unwatched(functools.partial(torch.mul, other=1), x)\n"
                                                "return launch(y, y, shift=0.0, floor=0.0)"),
    Candidate("number_for_the_host", MEAN, "m = launch(x.mean())\n"
                                           "return m if m.is_meta else torch.full_like(m, m.item())"),
    Candidate("waits_for_the_gpu", ADD, "y = launch(x)\ntorch.cuda.synchronize()\nreturn y", device="cuda"),
    Candidate("joined_stream", ADD, _STREAM, init="self.side = torch.cuda.Stream()", device="cuda"),
    Candidate("tuple_for_a_list", PAIR, "return (launch(x),)"),
    Candidate("named_tuple", PAIR, "return Pair(launch(x))", "Pair = collections.namedtuple('Pair', 'y')"),
    Candidate("epilogue", SINE, "return launch(x.sin())"),
    Candidate("epilogue_in_place", SINE, "y = x.sin()\nreturn launch(y, y)"),
    Candidate("prologue", SINE, "return 1 - launch(x, scale=-1.0, shift=0.0).sin()"),
    Candidate("diagonal_into_zeros", DIAGONAL, DIAGONAL.open_forward),
    Candidate("turned_first", TURNED, "return launch(x.t().contiguous())"),
    Candidate("negated_in_the_kernel", NEGATED, "return launch(x, scale=-1.0, shift=-1.0)"),
    Candidate("repeated_first", REPEATED, "return launch(x.repeat(SIDE, 1))"),
    Candidate("identity_on_its_inputs", RELU, "return launch(x, shift=0.0, floor=0.0)"),
    Candidate("mean_in_another_order", MEAN, "return launch(x).mean(0).mean()"),
    Candidate("one_element", MEAN, "return launch(x.mean())"),
    Candidate("weight_after", SCALED, "return launch(x).mul_(self.weight)"),
    Candidate("tally_kept", TALLY, "self.total += x[0]\nreturn launch(x)"),
]
# fmt: on

"""Takes a Llama-style decoder through capture, solutions, tune and apply.

    python examples/llama/optimize.py WORKSPACE [--small] [--no-compile]

It needs `transformers`. The weights are random, so nothing is downloaded. On a GPU the model has the layers
of Llama 3.2 1B in bfloat16, and its norms, MLPs and attention get solutions in Triton. On the CPU it is
smaller, and the first two get solutions in C++.
"""

import argparse
import copy
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import harness

SOLUTIONS = Path(__file__).with_name("solutions")
# Layers, width, the MLP's width, heads, the vocabulary, and the tokens in each of two sequences.
SIZES = {
    "cuda": (16, 2048, 8192, 32, 32000, 2048),
    "cpu": (4, 256, 704, 8, 2048, 256),
    "small": (2, 64, 176, 4, 256, 24),
}
TUNING = {
    "cuda": ["llama_rms_norm/triton_row", "--grid", "WARPS=2,4,8,16"],
    "cpu": ["llama_rms_norm/cpp_row", "--grid", "LANES=16,32"],
}
ROUNDS = 15


def make_model(size: str, device: str) -> tuple[LlamaForCausalLM, torch.Tensor]:
    layers, width, mlp_width, heads, vocabulary, tokens = SIZES[size]
    config = LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=mlp_width,
        num_attention_heads=heads,
        num_key_value_heads=heads // 4,
        vocab_size=vocabulary,
        use_cache=False,
    )
    torch.manual_seed(0)
    with torch.device(device):
        model, ids = LlamaForCausalLM(config).eval(), torch.randint(vocabulary, (2, tokens))
    for name, weight in model.named_parameters():
        if "norm" in name:  # they start as ones, which would hide a kernel that ignores them
            torch.nn.init.normal_(weight, 1.0, 0.1)
    return model.to(torch.bfloat16 if device == "cuda" else torch.float32), ids


def kernelgauge(*arguments: str | Path) -> None:
    print("\n$ kernelgauge", *arguments, flush=True)
    if code := subprocess.call([sys.executable, "-m", "harness", *arguments]):
        sys.exit(code)


def error(logits: torch.Tensor, exact: torch.Tensor) -> float:
    return float((logits - exact).norm() / exact.norm())


def median_seconds(models: dict[str, Callable], ids: torch.Tensor) -> dict[str, float]:
    """They take turns, so that a change of clock speed or load falls on all of them."""
    times: dict[str, list[float]] = {name: [] for name in models}
    for _ in range(3 + ROUNDS):
        for name, model in models.items():
            started = time.perf_counter()
            model(ids).logits[0, 0, 0].item()  # waits for the GPU
            times[name].append(time.perf_counter() - started)
    return {name: statistics.median(each[-ROUNDS:]) for name, each in times.items()}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("workspace", type=Path, help="a new folder, for the problems, solutions and results")
    parser.add_argument("--device", choices=["cuda", "cpu"], help="default: cuda if there is a GPU")
    parser.add_argument("--small", action="store_true", help="a tiny model, and solutions even if slower")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    args = parser.parse_args()
    root, device = args.workspace, args.device or ("cuda" if torch.cuda.is_available() else "cpu")
    if root.exists():
        parser.error(f"{root} exists; name a new folder")
    model, ids = make_model("small" if args.small else device, device)
    eager = copy.deepcopy(model)

    harness.capture(model, (ids,), root=root)

    # This is where you would write your own, from problems/<name>/reference.py.
    others = shutil.ignore_patterns("cpp_*" if device == "cuda" else "triton_*")
    shutil.copytree(SOLUTIONS, root / "solutions", ignore=others)
    options = ["--root", root, "--device", device]
    kernelgauge("tune", *TUNING[device], "--write", *options)
    kernelgauge("run", *options)

    print()
    # Nothing changes the weights here, so no call needs to check them.
    applied = harness.apply(model, root, min_speedup=0 if args.small else 1, frozen=True)

    exact = copy.deepcopy(eager).to(torch.float32 if device == "cuda" else torch.float64)(ids).logits
    models = {"eager": eager, "applied": model}
    if not args.no_compile:
        models["torch.compile"] = torch.compile(copy.deepcopy(eager))
    errors = {name: error(each(ids).logits, exact) for name, each in models.items()}
    print(f"\nIn one call of the model, {applied.solution_calls} calls ran a solution.")
    seconds = median_seconds(models, ids)
    print(f"{'':14}{'time':>12}{'speedup':>10}{'error of the logits':>22}")
    for name, each in seconds.items():
        print(f"{name:14}{each * 1e3:9.2f} ms{seconds['eager'] / each:9.2f}x{errors[name]:22.1e}")
    if not errors["applied"] <= 2 * errors["eager"]:
        sys.exit("The logits are further from those of a more precise model than rounding explains.")


if __name__ == "__main__":
    main()

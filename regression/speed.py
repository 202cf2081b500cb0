"""One run of `steering speed`."""

import platform
import sys
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from steering.errors import SteeringError
from steering.models.loading import choose_device, choose_dtype, load_model
from steering.models.pairs import read_pairs
from steering.models.sites import context_window

from .speed_figures import KINDS, Figure, Missing, Results
from .speed_kernels import CPU_SHAPES, GPU_SHAPES, measure_kernels
from .speed_learning import Pairs, learn, measure_learning
from .speed_models import Subject, measure_hooks, measure_latency, stand_in

GPU_PROMPTS, CPU_PROMPTS = (8, 4352), (2, 512)
STAND_IN_PAIRS = 20


@dataclass(frozen=True)
class Plan:
    """What is None takes the device's default."""

    parts: Collection[str]
    model: str | None
    dtype: str | None
    device: str | None
    data: Path | None
    batch: int | None
    tokens: int | None
    rounds: int | None


def measure(plan: Plan) -> Results:
    place = choose_device(plan.device)
    device = torch.device("cuda" if place == "auto" else place)
    if device.type not in ("cpu", "cuda"):
        raise SteeringError(f"steering speed has no clock for {device.type}; use --device cpu or cuda")
    pairs: Pairs = [record.fields for record in read_pairs(plan.data)]
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            found = list(map(_shown, _figures(plan, device, pairs)))
    except torch.OutOfMemoryError:
        raise SteeringError("the GPU ran out of memory; lower --batch or --tokens, or give a smaller --model") from None
    order = list(KINDS)
    figures = sorted((each for each in found if isinstance(each, Figure)), key=lambda each: order.index(each.id))
    return Results(_machine(device), figures, [each for each in found if isinstance(each, Missing)])


def _shown(found: Figure | Missing) -> Figure | Missing:
    """As it comes, so that a long run that is stopped has not been for nothing."""
    if isinstance(found, Figure):
        print(f"  {KINDS[found.id].meaning}: {found.value:.4g}", file=sys.stderr, flush=True)
    return found


def _figures(plan: Plan, device: torch.device, pairs: Pairs) -> Iterator[Figure | Missing]:
    on_gpu = device.type == "cuda"
    dtype = choose_dtype(plan.dtype or ("bfloat16" if on_gpu else "float32"))
    if set(plan.parts) != {"kernels"}:
        yield from _model_figures(plan, _subject(plan, device, dtype), pairs)
    if "kernels" in plan.parts:
        shapes = GPU_SHAPES if on_gpu else CPU_SHAPES
        if plan.batch or plan.tokens:
            batch, tokens, heads, size = shapes[0]
            shapes = [(plan.batch or batch, plan.tokens or tokens, heads, size)]
        yield from measure_kernels(shapes, device, dtype, plan.rounds or (100 if on_gpu else 15))


def _model_figures(plan: Plan, subject: Subject, pairs: Pairs) -> Iterator[Figure | Missing]:
    on_gpu = subject.model.device.type == "cuda"
    batch, tokens = GPU_PROMPTS if on_gpu else CPU_PROMPTS
    prompts = (plan.batch or batch, plan.tokens or min(tokens, context_window(subject.model)))
    if "learning" in plan.parts:
        enough = pairs if subject.real_size or plan.data else pairs[:STAND_IN_PAIRS]
        yield from measure_learning(subject, enough, plan.rounds or 3)
    if not {"latency", "hooks"}.intersection(plan.parts):
        return
    prism = learn(subject, pairs[:8])
    if "latency" in plan.parts:
        yield from measure_latency(subject, prism, prompts, plan.rounds or 8, targeted=prompts == GPU_PROMPTS)
    if "hooks" in plan.parts:
        yield from measure_hooks(subject, prism, plan.rounds or 5)


def _subject(plan: Plan, device: torch.device, dtype: torch.dtype) -> Subject:
    if plan.model is None:
        return stand_in(device, dtype)
    # By its last name, so that runs compare wherever the folder lies.
    return Subject(Path(plan.model).resolve().name, *load_model(plan.model, dtype=plan.dtype, device=plan.device))


def _machine(device: torch.device) -> dict[str, Any]:
    on_gpu = device.type == "cuda"
    name = torch.cuda.get_device_name(device) if on_gpu else f"{platform.machine()} CPU"
    packages = {package: version(package) for package in ("steering-suite", "torch", "transformers")}
    return {"device": name, "threads": torch.get_num_threads(), **packages}

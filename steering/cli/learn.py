"""`steering learn`."""

import os
import warnings
from collections.abc import Callable
from contextlib import suppress
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ..errors import SteeringError, SteeringWarning
from ..io.tables import read_labelled
from .options import Device, Dtype, Model

if TYPE_CHECKING:
    from ..artifacts.loading import Artifact

learn = typer.Typer(
    help="Learn an artifact from a model. Under torchrun or accelerate launch, the processes share the work.",
    no_args_is_help=True,
    rich_markup_mode=None,
)

Out = Annotated[Path, typer.Option(help="The .safetensors file to write.", show_default=False)]
PairFile = Annotated[Path | None, typer.Option(help="Pairs as JSON Lines, CSV or TSV. Default: the 100 built-in ones.")]
Gamma = Annotated[float, typer.Option(help="The share of the singular values that a projector keeps.")]
DeltaMin = Annotated[float, typer.Option(help="The threshold on a head's discriminability D.")]


class Profile(StrEnum):
    released = "released"
    paper = "paper"


class Method(StrEnum):
    ccs = "ccs"
    unprojected = "unprojected"
    mean_difference = "mean_difference"


@learn.command()
def prism(
    model: Model,
    out: Out,
    data: PairFile = None,
    gamma: Gamma = 0.998,
    delta_min: DeltaMin = 0.08,
    profile: Annotated[Profile, typer.Option(help="Follow the authors' code, or their paper.")] = Profile.released,
    dtype: Dtype = None,
    device: Device = None,
) -> None:
    """Prism-Δ projectors for keys and values."""
    from ..artifacts.prism import learn_prism

    pairs = _checked_pairs(data, gamma, delta_min)
    _learn(learn_prism, model, dtype, device, out, pairs=pairs, gamma=gamma, delta_min=delta_min, profile=profile.value)


@learn.command()
def seka(
    model: Model,
    out: Out,
    data: PairFile = None,
    gamma: Gamma = 0.998,
    delta_min: DeltaMin = 0.08,
    dtype: Dtype = None,
    device: Device = None,
) -> None:
    """SEKA's positive and negative key projectors."""
    from ..artifacts.seka import learn_seka

    pairs = _checked_pairs(data, gamma, delta_min)
    _learn(learn_seka, model, dtype, device, out, pairs=pairs, gamma=gamma, delta_min=delta_min)


@learn.command()
def ccs(
    model: Model,
    out: Out,
    data: Annotated[Path, typer.Option(help="Labelled texts as CSV, TSV or JSON Lines.", show_default=False)],
    target: Annotated[str, typer.Option(help="The label to steer toward.", show_default=False)],
    text_column: Annotated[str, typer.Option(help="A name, or a number from 1.")] = "text",
    label_column: Annotated[str, typer.Option(help="A name, or a number from 1.")] = "label",
    header: Annotated[
        bool | None, typer.Option(help="Whether there is a header row. Default: only if a column is named.")
    ] = None,
    classes: Annotated[str | None, typer.Option(help="The labels to use, with commas between. Default: all.")] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Use the first N texts of each class.")] = None,
    layer: Annotated[int | None, typer.Option(help="The block to steer, from 0. Default: the middle one.")] = None,
    layers: Annotated[str | None, typer.Option(help="More blocks to keep statistics for, as in 10-12,20.")] = None,
    k: Annotated[int, typer.Option("--k", help="The size of the subspace.")] = 32,
    r: Annotated[float, typer.Option("--r", help="The weight of the other classes.")] = 1.0,
    method: Annotated[Method, typer.Option(help="CCS, or one of its baselines.")] = Method.ccs,
    neutral: Annotated[str | None, typer.Option(help="The label that mean_difference subtracts.")] = None,
    keep_first: Annotated[bool, typer.Option("--keep-first", help="Pool the first token too.")] = False,
    dtype: Dtype = None,
    device: Device = None,
) -> None:
    """A CCS vector, with the class statistics that serve any other target, k and r."""
    texts = read_labelled(data, text_column, label_column, header=header)
    if classes is not None:
        wanted = [name.strip() for name in classes.split(",")]
        if missing := [name for name in wanted if name not in texts]:
            raise SteeringError(f"no text in {data} has the label {missing[0]!r}; take it out of --classes")
        texts = {name: texts[name] for name in wanted}
    from ..artifacts.ccs import Recipe, learn_ccs
    from ..models.loading import load_config
    from ..models.sites import geometry

    Recipe(target, layer or 0, k, r, method.value, neutral).check(texts, geometry(load_config(model)).hidden_size)
    _learn(
        learn_ccs,
        model,
        dtype,
        device,
        out,
        texts={name: given[:limit] for name, given in texts.items()},
        target=target,
        layer=layer,
        layers=layers,
        k=k,
        r=r,
        method=method.value,
        neutral=neutral,
        keep_first=keep_first,
    )


def _checked_pairs(data: Path | None, gamma: float, delta_min: float) -> object:
    """Mistakes are found before the model is loaded."""
    from ..artifacts.highlighting import check_thresholds
    from ..models.pairs import read_pairs

    check_thresholds(gamma, delta_min)
    return read_pairs(data)


def _learn(
    learner: Callable[..., "Artifact"], model: str, dtype: str | None, device: str | None, out: Path, **settings: Any
) -> None:
    from ..models.loading import load_model
    from ..models.sharding import launched

    _check_writable(out)
    with launched() as is_first, warnings.catch_warnings():
        if not is_first:
            warnings.simplefilter("ignore", SteeringWarning)
        artifact = learner(*load_model(model, dtype=dtype, device=device), sharded=True, **settings)
    if is_first:
        artifact.save(out)
        print(f"Wrote {out}: {artifact}")


def _check_writable(out: Path) -> None:
    with suppress(OSError):
        folder = next((parent for parent in out.absolute().parents if parent.exists()), out)
        if not out.is_dir() and folder.is_dir() and os.access(folder, os.W_OK):
            return
    raise SteeringError(f"cannot write {out}; name a file in a folder that you may write to")

"""`steering generate`."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ..errors import SteeringError
from .options import Device, Dtype, Model

if TYPE_CHECKING:
    from torch import Tensor


def generate(
    prompt: Annotated[str, typer.Argument(help=r"For Prism-Δ and SEKA, with **highlights**; \** is plain text.")],
    model: Model,
    artifact: Annotated[Path, typer.Option(help="Ours, or one of the authors' .pt files.", show_default=False)],
    gain_k: Annotated[float | None, typer.Option(help="Prism-Δ: the gain on keys. Default: 0.4.")] = None,
    gain_v: Annotated[float | None, typer.Option(help="Prism-Δ: the gain on values. Default: 0.")] = None,
    delta_min: Annotated[float | None, typer.Option(help="Prism-Δ: another threshold than the artifact's.")] = None,
    gain_pos: Annotated[float | None, typer.Option(help="SEKA: the gain on P⁺. Default: 1.")] = None,
    gain_neg: Annotated[float | None, typer.Option(help="SEKA: the gain on P⁻. Default: 0.")] = None,
    layers: Annotated[str | None, typer.Option(help="Prism-Δ, SEKA: as in last10 or 4-7,12. Default: all.")] = None,
    marker: Annotated[
        str | None, typer.Option(help="Prism-Δ, SEKA: one marker, or two with a space between. Default: **.")
    ] = None,
    alpha: Annotated[float | None, typer.Option(help="CCS: the strength. Default: 0.2.")] = None,
    target: Annotated[str | None, typer.Option(help="CCS: another class than the artifact's target.")] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Put the prompt through the chat template.")] = False,
    max_new_tokens: Annotated[int, typer.Option(min=1)] = 32,
    dtype: Dtype = None,
    device: Device = None,
) -> None:
    """Plain and steered greedy text, side by side."""
    from .. import Ccs, Prism, Seka, encode, load
    from ..models.loading import load_config, load_model
    from ..models.markers import parse_markers
    from ..models.sites import check_window

    loaded: Any = load(artifact)
    highlighting = {"layers": layers, "marker": marker}
    options: dict[type, dict[str, Any]] = {
        Prism: {"gain_k": gain_k, "gain_v": gain_v, "delta_min": delta_min, **highlighting},
        Seka: {"gain_pos": gain_pos, "gain_neg": gain_neg, **highlighting},
        Ccs: {"alpha": alpha, "target": target},
    }
    given = {name: value for kind in options.values() for name, value in kind.items() if value is not None}
    if foreign := [name for name in given if name not in options[type(loaded)]]:
        raise SteeringError(f"--{foreign[0].replace('_', '-')} is not for this artifact ({loaded}); leave it out")
    if changes := {name: given.pop(name) for name in ("delta_min", "target") if name in given}:
        loaded = loaded.refit(**changes)

    highlights = not isinstance(loaded, Ccs)
    markers = given.pop("marker", "**").split()
    text, spans = parse_markers(prompt, markers * 2 if len(markers) == 1 else markers) if highlights else (prompt, [])
    if highlights and all(start == end for start, end in spans):
        raise SteeringError(f"the prompt has no highlight; put {markers[0]} and {markers[-1]} around some of its text")
    loaded.check_fit(load_config(model))
    network, tokenizer = load_model(model, dtype=dtype, device=device)
    batch, mask = encode(tokenizer, [text], spans=[spans], chat=chat)
    check_window(network, mask.shape[1] + max_new_tokens, f"the prompt, with {max_new_tokens} new tokens,")

    def answer(steering: AbstractContextManager[None]) -> str:
        with steering:
            ids = network.generate(
                **batch.to(network.device),
                max_new_tokens=max_new_tokens,
                do_sample=False,
                num_beams=1,
                pad_token_id=tokenizer.eos_token_id,
            )
        return tokenizer.decode(ids[0, mask.shape[1] :], skip_special_tokens=True)

    steered = answer(loaded.apply(network, mask, **given) if highlights else loaded.apply(network, **given))
    notes = [f"Artifact: {loaded}"]
    notes += [f'Highlighted: "{tokenizer.decode(run)}"' for run in _runs(batch["input_ids"][0].cpu(), mask[0])]
    _show(notes, {"Plain": answer(nullcontext()), "Steered": steered})


def _runs(ids: "Tensor", mask: "Tensor") -> list["Tensor"]:
    """The unbroken runs of highlighted tokens."""
    marked, lengths = mask.unique_consecutive(return_counts=True)
    return [run for run, is_marked in zip(ids.split(lengths.tolist()), marked, strict=True) if is_marked]


def _show(notes: list[str], answers: dict[str, str]) -> None:
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    from ..reports.terminal import printable

    console = Console()
    for note in notes:
        console.print(Text(printable(note)), soft_wrap=True)
    table = Table(*(Column(title, ratio=1, overflow="fold") for title in answers), expand=True)
    table.add_row(*(Text(printable(answer)) for answer in answers.values()))
    console.print(table)

"""Options that several commands share."""

from typing import Annotated

import typer

Model = Annotated[str, typer.Option(help="A Hub id or a model folder.", show_default=False)]
Dtype = Annotated[
    str | None,
    typer.Option(help="float32, bfloat16, float16 or float64. Default: float32 on a CPU, the model's own on a GPU."),
]
Device = Annotated[
    str | None, typer.Option(help="cpu, cuda, cuda:N, or auto to spread the model. Default: a GPU if there is one.")
]

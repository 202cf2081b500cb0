"""`steering bench`."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from steering.cli.options import Device, Dtype, EngineName, Model
from steering.engines.table import engine_class
from steering.errors import SteeringError
from steering.methods import registry


def bench(
    model: Model,
    tasks: Annotated[
        str, Option(help="all, or some of counterfact, biasbios, pronoun_change, lost_in_the_middle. Also goemotions.")
    ],
    methods: Annotated[
        str,
        Option(
            help=f"all for the tasks' usual ones, or some of {', '.join(registry())}. "
            "An ablation, a control or a setting follows a colon, as in METHOD:zero_gain or METHOD:SETTING=1."
        ),
    ],
    out: Annotated[Path, Option(help="The folder for the results. The same command resumes from it.")],
    data: Annotated[
        str | None, Option(help="A file, a folder of data, or `sample` for an offline trial. Default: the Hub.")
    ] = None,
    limit: Annotated[int | None, Option(min=1, help="Use the first N test cases of each task.")] = None,
    protocol: Annotated[str, Option(help="default, or released for the authors' scoring.")] = "default",
    settings: Annotated[
        list[str] | None, Option("--set", help="A setting, as NAME=1 or METHOD.NAME=1. May be repeated.")
    ] = None,
    tune: Annotated[bool, Option("--tune", help="Choose the settings that are not given on validation cases.")] = False,
    validation_limit: Annotated[int, Option(min=1, help="Validation cases for tuning and for choosing heads.")] = 100,
    artifact: Annotated[Path | None, Option(help="An artifact, in place of learning one.")] = None,
    pairs: Annotated[Path | None, Option(help="Contrastive pairs to learn from, in place of the built-in.")] = None,
    heads: Annotated[Path | None, Option(help='Chosen heads, as JSON: {"layer": [heads]}.')] = None,
    port: Annotated[str | None, Option(help="A whole-model port to run the methods that it can.")] = None,
    positions: Annotated[str | None, Option(help="Where the gold passage goes, such as 0,9,19.")] = None,
    highlight: Annotated[str, Option(help="The passages to highlight: middle, or gold as an upper bound.")] = "middle",
    main_metric_only: Annotated[
        bool, Option("--main-metric-only", help="Skip paraphrase, fluency and consistency, which take most time.")
    ] = False,
    batch_size: Annotated[int, Option(min=1, help="The most prompts in a batch.")] = 16,
    dtype: Dtype = None,
    device: Device = None,
    engine: EngineName = "transformers",
) -> None:
    """Benchmark steering methods on a model, and write a report."""
    from steering.cli.inputs import read_inputs
    from steering.methods.method import Context
    from steering.models.loading import load_model
    from steering.models.sharding import launched
    from steering.storage.cache import Cache, locked

    from ..results.build import build_results
    from ..results.format import FILE
    from ..results.report import write_run
    from ..results.tables import as_text, results_sections
    from ..run.bench import run
    from ..run.plan import Plan, choose
    from ..run.runner import Runner
    from ..tasks.task import TaskOptions

    options = TaskOptions(data, protocol, main_metric_only, _positions(positions), highlight)
    plan = Plan(*choose(tasks, methods, settings or [], options), limit, tune, validation_limit)
    inputs = read_inputs({name for choice in plan.choices for name in choice.method.uses}, artifact, pairs, heads, port)
    open_engine = engine_class(engine)
    with launched() as processes:
        loaded = load_model(model, dtype=dtype, device=device)
        with locked(out / FILE):  # A folder that cannot be written is met now.
            pass
        cache = Cache(*loaded, processes)
        runner = Runner(cache, out / "progress", batch_size)
        cells = run(plan, Context(open_engine(*loaded), cache, inputs), runner)
    if processes.is_first:
        results = build_results(cache, cells)
        write_run(out, results, cells)
        print(as_text(results_sections(results)))
        print(f"Wrote {out / FILE} and {out / 'report.html'}", file=sys.stderr)
    runner.finish()


def _positions(listed: str | None) -> list[int] | None:
    try:
        return None if listed is None else [int(position) for position in listed.split(",")]
    except ValueError:
        raise SteeringError(f"--positions is {listed!r}; give whole numbers with commas between") from None

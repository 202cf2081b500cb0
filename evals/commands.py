"""`steering bench` and `steering compare`. Each imports what it needs when it runs, so that `--help` is quick."""

import math
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from steering.cli.options import Device, Dtype, Model
from steering.errors import SteeringError


def bench(
    model: Model,
    tasks: Annotated[
        str, Option(help="all, or some of counterfact, biasbios, pronoun_change, lost_in_the_middle. Also goemotions.")
    ],
    methods: Annotated[
        str,
        Option(
            help="all, or some of vanilla, marked, pasta, spa, seka, prism, prism_v. Ablations and controls: "
            "prism:independent, prism:uniform, prism:identity, prism:zero_gain, prism_v:values_only, prism:gain_k=1. "
            "For goemotions: vanilla, ccs, mean_difference, unprojected, each over a range of alpha unless it is set."
        ),
    ],
    out: Annotated[Path, Option(help="The folder for the results. The same command resumes from it.")],
    data: Annotated[
        str | None, Option(help="A file, a folder of data, or `sample` for an offline trial. Default: the Hub.")
    ] = None,
    limit: Annotated[int | None, Option(min=1, help="Use the first N test cases of each task.")] = None,
    protocol: Annotated[str, Option(help="default, or released for the authors' scoring.")] = "default",
    settings: Annotated[
        list[str] | None, Option("--set", help="A setting, such as gain_k=0.4 or prism.gamma=0.9. May be repeated.")
    ] = None,
    tune: Annotated[bool, Option("--tune", help="Choose the settings that are not given on validation cases.")] = False,
    validation_limit: Annotated[int, Option(min=1, help="Validation cases for tuning and for PASTA's heads.")] = 100,
    artifact: Annotated[Path | None, Option(help="Learned projections, in place of learning them.")] = None,
    pairs: Annotated[Path | None, Option(help="Contrastive pairs to learn from, in place of the built-in.")] = None,
    heads: Annotated[Path | None, Option(help='PASTA\'s heads, as JSON: {"layer": [heads]}.')] = None,
    port: Annotated[str | None, Option(help="A whole-model port that runs prism and prism_v.")] = None,
    positions: Annotated[str | None, Option(help="Where the gold passage goes, such as 0,9,19.")] = None,
    highlight: Annotated[str, Option(help="The passages to highlight: middle, or gold as an upper bound.")] = "middle",
    main_metric_only: Annotated[
        bool, Option("--main-metric-only", help="Skip paraphrase, fluency and consistency, which take most time.")
    ] = False,
    batch_size: Annotated[int, Option(min=1, help="The most prompts in a batch.")] = 16,
    dtype: Dtype = None,
    device: Device = None,
) -> None:
    """Benchmark steering methods on a model, and write a report."""
    from steering.models.loading import load_model
    from steering.models.sharding import launched

    from .bench import run
    from .benchmark import TaskOptions
    from .inputs import Inputs
    from .kit import Kit
    from .plan import Plan, choose
    from .report import write_run
    from .results import FILE, build_results
    from .runner import Runner
    from .store import locked
    from .tables import as_text, results_sections

    options = TaskOptions(data, protocol, main_metric_only, _positions(positions), highlight)
    plan = Plan(*choose(tasks, methods, settings or [], options), limit, tune, validation_limit, batch_size)
    used = {name for choice in plan.choices for name in choice.method.uses}
    inputs = Inputs(used, artifact=artifact, pairs=pairs, heads=heads, port=port)
    with launched() as processes:
        loaded = load_model(model, dtype=dtype, device=device)
        with locked(out / FILE):  # A folder that cannot be written is met now.
            pass
        kit = Kit(*loaded, inputs, sharded=True)
        runner = Runner(kit, out / "progress", batch_size)
        cells = run(plan, kit, runner)
    if processes.is_first:
        results = build_results(kit.describe(), cells)
        write_run(out, results, cells)
        print(as_text(results_sections(results)))
        print(f"Wrote {out / FILE} and {out / 'report.html'}", file=sys.stderr)
    runner.finish()


def _positions(listed: str | None) -> list[int] | None:
    try:
        return None if listed is None else [int(position) for position in listed.split(",")]
    except ValueError:
        raise SteeringError(f"--positions is {listed!r}; give whole numbers with commas between") from None


def compare(
    old: Annotated[Path, Argument(help="A results.json, or the folder that holds it.")],
    new: Annotated[Path, Argument(help="Likewise, for the run under test.")],
    margin: Annotated[float, Option(help="The fall that is tolerated. For a share, 0.01 is one point.")] = 0.01,
    level: Annotated[float, Option(help="The chance of a false alarm, over all metrics together.")] = 0.05,
) -> None:
    """Fail if a benchmark result got worse: exit 1 on a regression, and 2 if the runs are not comparable."""
    from .comparison import changes
    from .results import read_results
    from .tables import as_text, changes_section

    if not (0 <= margin < math.inf and 0 < level < 1):
        raise SteeringError("give a --margin of 0 or more, and a --level between 0 and 1")
    found = changes(read_results(old), read_results(new), margin)
    print(as_text([changes_section(found, level, margin)]))
    raise typer.Exit(1 if any(change.p < level for change in found) else 0)

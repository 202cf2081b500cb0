"""`steering bench`."""

from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any

from typer import Context, Option
from typer.core import TyperCommand

from steering.errors import SteeringError
from steering.methods import registry
from steering.options import Device, Dtype, EngineName, SettingsFile, TemplateArgs


def bench(
    context: Context,
    model: Annotated[list[str] | None, Option(help="A Hub id or a model folder. May be repeated.")] = None,
    tasks: Annotated[
        str | None,
        Option(
            help="all, or some of counterfact, biasbios, pronoun_change, lost_in_the_middle. Also goemotions, "
            "pronoun_likelihood, a table or JSON Lines of your own, a Python file, or lm_eval:TASK."
        ),
    ] = None,
    methods: Annotated[
        str | None,
        Option(
            help=f"all for the tasks' usual ones and the controls, or some of {', '.join(registry())}. Also a Python "
            "file, or an artifact. A variant or a setting follows a colon, as in METHOD:zero_gain or METHOD:SETTING=1."
        ),
    ] = None,
    out: Annotated[Path | None, Option(help="The folder for the results. The same command resumes from it.")] = None,
    config: Annotated[Path | None, Option(help="A YAML file of these options. The command line wins.")] = None,
    data: Annotated[
        str | None, Option(help="A file, a folder of data, or `sample` for an offline trial. Default: the Hub.")
    ] = None,
    limit: Annotated[int | None, Option(min=1, help="Use the first N test cases of each task.")] = None,
    protocol: Annotated[str, Option(help="default, or released for the authors' scoring.")] = "default",
    chat: Annotated[bool, Option("--chat/--no-chat", help="Put the prompts through the chat template.")] = False,
    template_arg: TemplateArgs = None,
    set: Annotated[list[str] | None, Option(help="A setting, as NAME=1 or METHOD.NAME=1. May be repeated.")] = None,
    sweep: Annotated[
        list[str] | None, Option(help="A row for each value, as NAME=1,2,4. Repeat it for a grid.")
    ] = None,
    settings: SettingsFile = None,
    tune: Annotated[
        bool, Option("--tune/--no-tune", help="Choose the settings that are not given on validation cases.")
    ] = False,
    trials: Annotated[
        int | None, Option(help="The budget of --tune for each method. Default: a third of its grid, from 12 to 60.")
    ] = None,
    seeds: Annotated[int, Option(min=1, help="The draws of each random control, whose row is their mean.")] = 3,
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
    strengths: Annotated[str, Option(help="Multiples of each method's strength, for the trade-offs.")] = "0.5,1,2,4",
    match_steps: Annotated[
        int, Option(min=0, help="The most further strengths of each method, which close in on matched harm.")
    ] = 0,
    tradeoff_limit: Annotated[int, Option(help="Test cases for each point of the trade-offs; 0 for none.")] = 20,
    unrelated: Annotated[Path | None, Option(help="Text for the side effects, with a passage on each line.")] = None,
    batch_size: Annotated[int, Option(min=1, help="The most prompts in a batch.")] = 16,
    dtype: Dtype = None,
    device: Device = None,
    engine: EngineName = "transformers",
    url: Annotated[str | None, Option(help="A server that runs the model, and is to answer the prompts.")] = None,
    dialect: Annotated[
        str | None, Option(help="How requests to it carry edits: edits, vllm-lens, llama-server or a Python file.")
    ] = None,
    timeout: Annotated[float, Option(help="The seconds that the server has for one request.")] = 600.0,
) -> None:
    """Benchmark steering methods on one model or several, and write a report."""
    from ..run.job import jobs, read_config
    from ..run.launch import launch

    options = {name: value for name, value in context.params.items() if name != "config"}
    sources: dict[str, Any] = {name: context.get_parameter_source(name) for name in options}
    given = {name: options.pop(name) for name, source in sources.items() if source.name != "DEFAULT"}
    launch(jobs(options, read_config(config) if config else {}, given), config)


class _Withdrawing(TyperCommand):
    """Sets the folder's earlier results aside first, since even a command line that does not parse is a failed run."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        words = [part for word in args for part in (word.split("=", 1) if word.startswith("--") else [word])]
        if "--help" not in words:
            from ..run.folder import withdraw
            from ..run.job import named_files, read_yaml

            named, configured, inputs = dict(pairwise(words)), {}, list(named_files(words))
            if "--config" in named:
                with suppress(SteeringError):
                    configured = read_yaml(config := Path(named["--config"]))
                    inputs += [config.parent / path for path in named_files(configured)]
            if "--out" in named:
                withdraw(Path(named["--out"]), inputs)
            elif isinstance(out := configured.get("out"), str) and out:
                withdraw(config.parent / Path(out).expanduser(), inputs)
        return super().parse_args(ctx, args)


bench.cls = _Withdrawing  # type: ignore[attr-defined]

"""The options of one model's run: the command line's, over those of a configuration file."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

import yaml
from pydantic import BaseModel, BeforeValidator, Field, NonNegativeFloat, ValidationError

from steering.errors import SteeringError
from steering.io.files import read_text

Options = dict[str, Any]  # By the names of the command's options, with `_` for `-`.

_PATHS = ("out", "artifact", "pairs", "heads", "settings", "unrelated")
_NAMES_OR_PATHS = ("model", "tasks", "methods", "data", "port", "dialect")
_ASSIGNMENTS = ("set", "sweep")
_SPELLINGS = {
    "models": "model",
    "task": "tasks",
    "method": "methods",
    "sweeps": "sweep",
    "template_args": "template_arg",
}


def _listed(value: Any) -> Any:
    return [part.strip() for part in value.split(",") if part.strip()] if isinstance(value, str) else value


Listed = BeforeValidator(_listed)


class Job(BaseModel, extra="forbid", allow_inf_nan=False):
    """The command has the defaults, and says what each means."""

    model: str
    name: str | None = Field(None, pattern=r"^\w[\w.+-]*$")  # Of its folder, among several models.
    tasks: Annotated[list[str], Listed]
    methods: Annotated[list[str], Listed]
    out: Path
    data: str | None
    limit: int | None = Field(ge=1)
    protocol: str
    chat: bool
    template_arg: list[str] | None
    set: list[str]
    sweep: list[str]
    settings: Path | None
    tune: bool
    trials: int | None = Field(ge=2)
    seeds: int = Field(ge=1, le=100)
    validation_limit: int = Field(ge=1)
    artifact: Path | None
    pairs: Path | None
    heads: Path | None
    port: str | None
    positions: Annotated[list[int] | None, Listed]
    highlight: str
    main_metric_only: bool
    strengths: Annotated[list[NonNegativeFloat], Listed]
    match_steps: int = Field(ge=0, le=20)
    tradeoff_limit: int = Field(ge=0)
    unrelated: Path | None
    batch_size: int = Field(ge=1)
    dtype: str | None
    device: str | None
    engine: str
    url: str | None
    dialect: str | None
    timeout: float = Field(gt=0)


def jobs(defaults: Options, configured: Options, given: Options) -> list[Job]:
    """One for each model. `--set` and `--sweep` add to the file's; every other option replaces it."""
    listed = configured.get("model", [])
    models = [{"model": name} for name in given.get("model", ())]
    # A model that the command line names keeps the options that the file has for it.
    models = [each for one in models for each in [own for own in listed if own["model"] == one["model"]] or [one]]
    found = []
    for own in models or listed or [{"model": None}]:
        layers = [defaults, configured, own, given]
        options = {name: value for layer in layers for name, value in layer.items()} | {"model": own["model"]}
        options |= {name: [each for layer in layers for each in layer.get(name) or ()] for name in _ASSIGNMENTS}
        if missing := [name for name in ("model", "tasks", "methods", "out") if options[name] is None]:
            raise SteeringError(f"--{missing[0]} is missing; give it, here or in the file of --config")
        try:
            job = Job(**options)
        except ValidationError as errors:
            error = errors.errors()[0]
            name = str(error["loc"][0])
            flag = f"--{name.replace('_', '-')}" if name in given else name
            rule = re.sub(r"^\w+ should", "it must", error["msg"])
            rule = "give whole numbers with commas between" if name == "positions" else rule
            raise SteeringError(f"{flag} is {options[name]!r}; {rule}") from None
        if job not in found:
            found.append(job)
    return found


def folders(jobs: list[Job]) -> list[str]:
    """Within `out`. Each of several models has one, named as briefly as tells it from the others."""
    if len(jobs) == 1 and not jobs[0].name:
        return [""]
    parts = [re.findall(r"\w[\w.+-]*", job.model) or ["model"] for job in jobs]
    short = [each[-1].lower() for each in parts]
    names = [
        job.name or "--".join(each if short.count(each[-1].lower()) > 1 else each[-1:])
        for job, each in zip(jobs, parts, strict=True)
    ]
    lowered = [name.lower() for name in names]
    if clash := next((name for name in lowered if lowered.count(name) > 1 or name == "progress"), None):
        raise SteeringError(f"the folder {clash} would serve twice; list the models in a --config file, with names")
    return names


def named_files(options: Any) -> Iterator[Path]:
    """Whatever the options name that is a file, for a run that may be too wrong to say which are its inputs."""
    if isinstance(options, Mapping | list | tuple):
        for each in options.values() if isinstance(options, Mapping) else options:
            yield from named_files(each)
    elif isinstance(options, str | Path):
        yield from (Path(part.strip()) for part in {str(options), *re.split("[,:=]", str(options))} if part.strip())


class _Loader(yaml.BaseLoader):
    """Every scalar stays text, for the option's own type to read, and no tag does anything."""

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        keys = [_key(key.value) for key, _ in node.value if isinstance(key.value, str)]
        if twice := next((key for key in keys if keys.count(key) > 1), None):
            raise yaml.MarkedYAMLError(problem=f"{twice} is given twice", problem_mark=node.start_mark)
        mapping = super().construct_mapping(node, deep)
        shared = mapping.pop("<<", {})
        return (shared if isinstance(shared, dict) else {"<<": shared}) | mapping


def read_yaml(path: Path) -> Options:
    try:
        content = yaml.load(read_text(path), _Loader)
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        place, problem = f", line {mark.line + 1}" if mark else "", getattr(error, "problem", error)
        raise SteeringError(f"{path}{place}: {problem}; write it as YAML, with spaces to indent") from None
    if not isinstance(content, dict):
        raise SteeringError(f"{path} names no options; write one on each line, as in `tasks: [counterfact]`")
    return {_key(key): value for key, value in content.items()}


def read_config(path: Path) -> Options:
    """Its `model` is a list of each model's own options. Paths count from the file's folder."""
    content = read_yaml(path)
    models = content.pop("model", [])
    models = models if isinstance(models, list) else _listed(models) if isinstance(models, str) else [models]
    entries = [_options(each if isinstance(each, dict) else {"model": each}, path, "out") for each in models]
    if not all(isinstance(each.get("model"), str) for each in entries):
        raise SteeringError(f"{path}: each of the models must be a name, or have a line `model: NAME`")
    return _options(content, path, "name") | {"model": entries}


def _key(key: str) -> str:
    key = key.strip().lower().lstrip("-").replace("-", "_")
    return _SPELLINGS.get(key, key)


def _options(content: Options, path: Path, refused: str) -> Options:
    options: Options = {}
    for key, value in content.items():
        if (name := _key(key)) == refused or name not in Job.model_fields:
            raise SteeringError(f"{path}: {key} is no option here; `steering bench --help` lists them")
        if value in ("", "~", "null"):
            continue
        if name == "settings" and isinstance(value, dict):  # A natural slip.
            name = "set"
        if name in _ASSIGNMENTS:
            value = options.get(name, []) + _assignments(value, path)
        elif name == "template_arg":
            value = _template_arguments(value, path)
        elif name in ("tasks", "methods") and isinstance(value := _listed(value), list):
            value = [_beside(path, label, os.path.isfile) for each in value for label in _labels(each, path)]
        elif name in _NAMES_OR_PATHS and isinstance(value, str):
            value = _beside(path, value, os.path.exists)
        elif name in _PATHS and isinstance(value, str):
            value = path.parent / Path(value).expanduser()
        options[name] = value
    return options


def _template_arguments(value: Any, path: Path) -> Any:
    """`NAME=VALUE`, from those words or from a mapping."""
    if not isinstance(value, dict):
        return [value] if isinstance(value, str) else value
    if not all(isinstance(each, str) for each in value.values()):
        raise SteeringError(f"{path}: a template argument is a list or a mapping; write it as JSON, in quotes")
    return [f"{name}={each}" for name, each in value.items()]


def _labels(entry: Any, path: Path) -> list[str]:
    """`prism: {gain_k: 1}` is `prism:gain_k=1`."""
    if isinstance(entry, dict):
        return [":".join([name, *_assignments(settings or {}, path)]) for name, settings in entry.items()]
    if not isinstance(entry, str):
        raise SteeringError(f"{path}: a task or a method must be a name or a file, not a list")
    return [entry]


def _assignments(value: Any, path: Path, owner: str = "") -> list[str]:
    """`NAME=VALUE` or `METHOD.NAME=VALUE`, from those words or from mappings."""
    if isinstance(value, dict) and owner.count(".") < 2:
        return [each for name, inner in value.items() for each in _assignments(inner, path, f"{owner}{name}.")]
    values = value if isinstance(value, list) else [value]
    if not all(isinstance(each, str) for each in values):
        raise SteeringError(
            f"{path}: write settings as `gain_k: 1` or `prism.gain_k: 1`, and sweeps as `gain_k: [1, 2]`"
        )
    return [f"{owner[:-1]}={','.join(values)}"] if owner else values


def _beside(config: Path, value: str, exists: Callable[[Path], bool]) -> str:
    """A file or folder next to the configuration, with whatever follows its colon; or else the name as it is."""
    prefix = "lm_eval:" if value.startswith("lm_eval:") else ""
    file, colon, rest = value.removeprefix(prefix).partition(":")
    beside = config.parent / Path(file).expanduser()
    return f"{prefix}{beside}{colon}{rest}" if file != "sample" and exists(beside) else value

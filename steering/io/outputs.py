"""What a command may write. No output destroys an input or another output, and no report outlives its run."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from fnmatch import fnmatch
from pathlib import Path

from ..errors import SteeringError
from .files import is_stream, read_json, write_text

# What transformers reads in a model's folder. A user may keep artifacts and reports beside them.
_MODEL_FILES = (
    *("*config.json", "*.index.json", "model.safetensors", "adapter_model.*", "pytorch_model*", "tokenizer*"),
    *("vocab*", "merges.txt", "special_tokens_map.json", "added_tokens.json", "chat_template*", "*.model"),
)
# How the report of each option begins, so that no other file is taken for one.
_OPENINGS = {
    "--json": rb'\{\s*"format": "steering-(verdict|inspection|comparison)',
    "--markdown": rb"# (.+ (passed|failed|incomplete)\n\n\d+ passed, |(Passed|FAILED)\W+\d+ of \d+ )",
    "--html": rb"<!doctype html>\n(.*\n){4}<meta http-equiv=.* content=\"default-src 'none'; img-src data:; ",
    **dict.fromkeys(("--junit", "--junitxml", "--junit-xml"), rb"<\?xml .*\?>\s*<testsuites"),
}


def check_outputs(
    outputs: Iterable[Path | None], inputs: Iterable[str | Path | None] = (), models: Iterable[str | None] = ()
) -> None:
    """Call it before any work, with each file that will be written.

    An input may be a file, or a folder for all files in it. Anything else, such as a module's name, is passed over.
    """
    if not (files := [path for path in outputs if path and not is_stream(path)]):
        return
    sources = [file for each in inputs if each for file in _files(Path(each))]
    sources += [file for model in models if model for file in _model_files(model)]
    taken = {_identity(file): f"the input {file}" for file in sources}
    for path in files:
        if other := taken.get(_identity(path)):
            raise SteeringError(f"{path} is named twice, and would overwrite {other}; write to another file")
        taken[_identity(path)] = f"the output {path}"
        _check_writable(path)


def _identity(path: Path) -> object:
    """The same for every link to a file, and for every spelling of its path."""
    real = os.path.realpath(path)
    try:
        status = Path(real).stat()
    except OSError:
        return real
    return status.st_dev, status.st_ino


def _check_writable(path: Path) -> None:
    real = Path(os.path.realpath(path))
    with suppress(OSError):
        if real.suffix == ".py" and real.exists():  # A port may import any module, and we write none.
            raise SteeringError(f"{path} is a Python file, and would be overwritten; write to another file")
        folder = next((parent for parent in real.parents if parent.exists()), real)
        is_free = not os.path.lexists(real) or (real.is_file() and os.access(real, os.W_OK))
        if is_free and folder.is_dir() and os.access(folder, os.W_OK):
            return
    raise SteeringError(f"cannot write {path}; name a file that you may write, in a folder that you may write to")


def _files(path: Path) -> list[Path]:
    with suppress(OSError):
        return [each for each in (path.rglob("*") if path.is_dir() else [path]) if each.is_file()]
    return []


def _model_files(model: str) -> list[Path]:
    if not os.path.isdir(folder := model):  # noqa: PTH112  Path.is_dir raises on a name that is too long.
        from huggingface_hub import try_to_load_from_cache

        with suppress(ValueError):
            if isinstance(config := try_to_load_from_cache(model, "config.json"), str):
                return _files(Path(config).parent)
        return []
    files = [each for each in Path(folder).glob("*") if any(fnmatch(each.name, name) for name in _MODEL_FILES)]
    for index in Path(folder).glob("*.index.json"):
        with suppress(SteeringError, LookupError, TypeError, AttributeError):  # Loading the model will say why.
            files += [Path(folder, shard) for shard in set(read_json(index)["weight_map"].values())]
    return files


@contextmanager
def fresh_reports(arguments: Sequence[str]) -> Iterator[None]:
    """Withdraws the earlier reports that a command line names, so that none can pass for this run's.

    They are emptied at once, which keeps their modes and holds even if the run is killed. At the end, those that
    are still empty are removed. So are the new ones after an error.
    """
    named = _named_reports(arguments)
    earlier = [path for option, path in named if _is_report(option, path)]
    for path in earlier:
        with suppress(SteeringError):
            write_text(path, "")
    try:
        yield
    except Exception:
        _remove(path for option, path in named if _is_report(option, path))
        raise
    finally:
        _remove(path for path in earlier if path.is_file() and not path.stat().st_size)


def _named_reports(arguments: Sequence[str]) -> list[tuple[str, Path]]:
    """It reads the words itself, since a command line that does not parse must withdraw its reports too."""
    words = iter(part for word in arguments for part in (word.split("=", 1) if word.startswith("--") else [word]))
    named, others = [], []
    for word in words:
        if word in _OPENINGS:
            named.append((word, Path(next(words, ""))))
        else:
            others.append(word)
    if {"--help", "-h"} & set(others):
        return []
    inputs = {_identity(Path(word)) for word in others}
    files = [(option, path) for option, path in named if not is_stream(path) and _identity(path) not in inputs]
    return [(option, Path(os.path.realpath(path))) for option, path in files]


def _is_report(option: str, path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return path.suffix != ".py" and os.access(path, os.W_OK) and bool(re.match(_OPENINGS[option], file.read(4096)))
    return False


def _remove(paths: Iterable[Path]) -> None:
    for path in paths:
        with suppress(OSError):
            path.unlink()

"""The folder of a run. No result in it passes for a later run's, and none is lost before it is replaced."""

import os
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

from steering.errors import SteeringError
from steering.io.documents import Document
from steering.storage.cache import locked

from ..results.format import FILE, MODELS, PROMPTS, SAMPLES, Results, heads_file

FILES = (PROMPTS, SAMPLES, "results.md", "report.html", FILE)
PREVIOUS = ".previous"


class Models(Document):
    """The subfolders that belong to the run. Any others may be the user's, or hold other runs."""

    format: Literal["steering-models"] = "steering-models"
    version: int = 1
    folders: list[str]


def withdraw(out: Path, inputs: Collection[Path]) -> None:
    """Sets the last run's files aside, for every model that it had."""
    names = [""]
    with suppress(SteeringError):
        names += [name for name in Models.load(out / MODELS).folders if name == Path(name).name != ".."]
    for name in names:
        _set_aside(out / name, inputs)


def claim(out: Path, names: list[str], inputs: Collection[Path]) -> None:
    """Before any long work, so that a folder which cannot be written is met now."""
    for name in names:
        with locked(out / name / FILE):
            pass
        _set_aside(out / name, inputs)
    if any(names):
        Models(folders=names).save(out / MODELS)
    else:
        (out / MODELS).unlink(missing_ok=True)


@contextmanager
def replacing_run(folder: Path, inputs: Collection[Path]) -> Iterator[None]:
    """Once the block has written the new files, they take the modes of those set aside, which are deleted."""
    with locked(folder / PREVIOUS):
        _set_aside(folder, inputs)  # Another run may have ended here meanwhile.
        yield
        for path in _without(_written(folder / PREVIOUS), inputs):
            with suppress(OSError):
                shutil.copymode(path, folder / path.name)
            path.unlink()
        with suppress(OSError):
            (folder / PREVIOUS).rmdir()


def _set_aside(folder: Path, inputs: Collection[Path]) -> None:
    if not (paths := _without(_written(folder), inputs)):
        return
    with locked(folder / FILE):
        try:
            (folder / PREVIOUS).mkdir(exist_ok=True)
            for path in filter(Path.is_file, paths):
                # Of a link, the file goes and the link stays, for the new results to be written through.
                shutil.move(path.resolve(), folder / PREVIOUS / path.name)
        except OSError as error:
            raise SteeringError(f"cannot write in {folder}: {error.strerror or error}") from None


def _written(folder: Path) -> list[Path]:
    """By the folder's own results. Without those, files of the same names are somebody else's."""
    with suppress(SteeringError, OSError):
        if (folder / FILE).is_file():
            heads = {
                heads_file(task, method)
                for task, methods in Results.load(folder / FILE).settings.items()
                for method, settings in methods.items()
                if settings.inputs.get("heads")
            }
            return [*(path for path in folder.iterdir() if path.name in heads), *(folder / name for name in FILES)]
    return []


def _without(paths: Iterable[Path], inputs: Collection[Path]) -> list[Path]:
    kept = set(map(os.path.realpath, inputs))
    return [path for path in paths if path.is_file() and os.path.realpath(path) not in kept]

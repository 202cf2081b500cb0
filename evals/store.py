"""Finished work on disk, by the digest of all that it depends on. Each file is whole or absent."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from steering.errors import SteeringError
from steering.io.files import check_format, read_json, write_json

from .digests import digest

_FORMAT = "steering-progress"


class Store:
    """A dictionary in a folder. Each addition is a file named by its keys, so that writers need no lock."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def read(self) -> dict[str, Any]:
        entries: dict[str, Any] = {}
        for path in sorted(self._folder.glob("*.json")):
            with suppress(SteeringError):  # What a power cut has damaged is done again.
                check_format(document := read_json(path), _FORMAT, 1, path)
                entries |= document["entries"]
        return entries

    def add(self, entries: dict[str, Any]) -> None:
        document = {"format": _FORMAT, "version": 1, "entries": entries}
        write_json(self._folder / f"{digest(list(entries))}.json", document)

    def clear(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Waits for other processes. The system frees the lock of one that is killed."""
    lock = FileLock(path.with_name(f".{path.name}.lock"))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except OSError as error:
        raise SteeringError(f"cannot write in {path.parent}: {error.strerror or error}") from None
    try:
        yield
    finally:
        lock.release()

"""Where a task's records come from: a file, a folder of data, the packaged sample or the Hub."""

import io
import pickle
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from steering.errors import SteeringError
from steering.io.files import MAX_BYTES, Record, read_records
from steering.io.tables import read_table

SAMPLE = "sample"
DATA = Path(__file__).parents[1] / "data"


@dataclass(frozen=True)
class Source:
    folder: str  # Within a folder of data. It also names the packaged sample.
    hub: str  # A dataset id.
    hub_file: str | None  # None for all the splits of that dataset.
    wanted: str  # The file to get when the Hub is out of reach.

    def read(self, data: str | None) -> tuple[str, list[Record]]:
        """What was read, in words, and its records."""
        if data is None:
            return f"Hub {self.hub}", self._from_hub()
        if data == SAMPLE:
            return "model-written sample", _read(DATA / f"{self.folder}.jsonl")
        path = self._find(Path(data).expanduser())
        return path.name, _read(path)

    def _find(self, path: Path) -> Path:
        if not path.exists():
            raise SteeringError(f"there is no {path}; give --data a file, a folder or the word {SAMPLE}")
        if not path.is_dir():
            return path
        folder = path / self.folder if (path / self.folder).is_dir() else path
        files = [file for file in sorted(folder.glob("[!.]*")) if _suffix(file) in _READERS]
        files = [file for file in files if file.name.startswith(f"{self.folder}.")] or files
        if not files:
            raise SteeringError(f"{folder} holds no {self.folder} data; put {self.wanted} in {path / self.folder}")
        if len(files) > 1:
            raise SteeringError(
                f"{folder} holds several data files ({files[0].name}, {files[1].name}); "
                f"name one, or keep one in {path / self.folder}"
            )
        return files[0]

    def _from_hub(self) -> list[Record]:
        from datasets import load_dataset
        from huggingface_hub import hf_hub_download

        try:
            if self.hub_file is None:
                splits = load_dataset(self.hub).items()
                return [record for name, rows in splits for record in _numbered(f"{self.hub}, {name}", rows)]
            path = Path(hf_hub_download(self.hub, self.hub_file, repo_type="dataset"))
        except Exception as error:  # The Hub, its HTTP client and datasets each raise classes of their own.
            raise SteeringError(
                f"cannot get {self.hub} from the Hub ({type(error).__name__}); "
                f"get {self.wanted} and pass it as --data, or try --data {SAMPLE}"
            ) from None
        return _read(path)


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _read(path: Path) -> list[Record]:
    if not (records := _READERS.get(_suffix(path), read_records)(path)):
        raise SteeringError(f"{path} holds no records")
    return records


def _numbered(origin: object, rows: Iterable[Any]) -> list[Record]:
    return [_record(f"{origin}, record {number}", row) for number, row in enumerate(rows, 1)]


def _record(place: str, row: Any) -> Record:
    if not isinstance(row, dict):
        raise SteeringError(f"{place}: a record must have named fields, and this is a {type(row).__name__}")
    return Record(place, {str(name).strip().lower(): value for name, value in row.items()})


def _read_table(path: Path) -> list[Record]:
    """Only the bios of LabHC/bias_in_bios are flat enough to be kept as a table."""
    return read_table(path, ("hard_text", "profession"))


def _read_parquet(path: Path) -> list[Record]:
    from pyarrow import ArrowException, parquet

    try:
        file = parquet.ParquetFile(path)
        if sum(file.metadata.row_group(group).total_byte_size for group in range(file.num_row_groups)) > MAX_BYTES:
            raise SteeringError(f"{path} holds more than {MAX_BYTES >> 20} MiB; use a part of it")
        return _numbered(path, file.read().to_pylist())
    except (ArrowException, OSError) as error:
        raise SteeringError(f"cannot read {path} as Parquet: {error}") from None


class _PlainUnpickler(pickle.Unpickler):
    """A pickle can run code only through a name that it imports, and this one imports none."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it would run {module}.{name}")


def _read_pickle(path: Path) -> list[Record]:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise pickle.UnpicklingError(f"it holds more than {MAX_BYTES >> 20} MiB")
        rows = list(_PlainUnpickler(io.BytesIO(path.read_bytes())).load())
    except Exception as error:  # A broken pickle raises nearly anything.
        raise SteeringError(f"cannot read {path} as plain data: {error}; save its records as JSON Lines") from None
    return _numbered(path, rows)


_READERS: dict[str, Callable[[Path], list[Record]]] = {
    ".json": read_records,
    ".jsonl": read_records,
    ".ndjson": read_records,
    ".csv": _read_table,
    ".tsv": _read_table,
    ".parquet": _read_parquet,
    ".pkl": _read_pickle,
}

"""Evaluates docs under a method: in chunks that are saved as they finish, and spread over the processes."""

import inspect
import shutil
from collections import defaultdict
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Literal

from tqdm import tqdm

from steering.errors import SteeringError
from steering.io.documents import Document
from steering.methods.method import Method
from steering.storage.cache import Cache, code_digest, digest, file_digest

from ..results.format import Sample
from ..tasks.judge import Judge
from ..tasks.task import Doc, Task
from .answers import aim, answer, batches


class Progress(Document):
    """A finished chunk. Its file is named by its keys, so that writers need no lock."""

    format: Literal["steering-progress"] = "steering-progress"
    version: int = 1
    entries: dict[str, Sample]  # By the digest of the doc.


class Runner:
    def __init__(self, cache: Cache, folder: Path, batch_size: int) -> None:
        self._cache, self._folder, self._batch_size = cache, folder, batch_size
        self._judge = Judge(lambda: (cache.model, cache.tokenizer))
        self._passing: list[Path] = []

    def evaluate(self, task: Task, method: Method, docs: list[Doc], title: str) -> list[Sample]:
        """In the order of `docs`, and the same in every process."""
        processes, folder = self._cache.processes, self._folder / self._key(task, method)
        if "port" in method.engine.identity():
            self._passing.append(folder)
        done, aimed = processes.merged(_finished(folder)), aim(method, task)
        # Chunks depend on neither the number of processes nor what is done, so even the rounding stays the same.
        chunks = batches(docs, lambda doc: len(doc["prompt"]), self._batch_size, method.engine.device)
        pending = [left for chunk in chunks if (left := [doc for doc in chunk if digest(doc) not in done])]
        finished, mine = len(docs) - sum(map(len, pending)), list(processes.own(pending))
        new: dict[str, Sample] = {}
        total = finished + sum(map(len, mine))
        with tqdm(desc=title, initial=finished, total=total, unit="prompt", disable=not processes.is_first) as bar:
            for chunk in mine:
                served = defaultdict(list)
                for doc in chunk:
                    served[aimed.get(doc["target"], method)].append(doc)
                samples = {key: one for group in served.items() for key, one in self._samples(task, *group).items()}
                Progress(entries=samples).save(folder / f"{digest(list(samples))}.json")
                new |= samples
                bar.update(len(chunk))
        done |= processes.merged(new)
        return [done[digest(doc)] for doc in docs]

    def finish(self) -> None:
        """A port may import code that we cannot see change, so its results serve only to resume this run."""
        for folder in self._passing:
            shutil.rmtree(folder, ignore_errors=True)

    def _key(self, task: Task, method: Method) -> str:
        """Of all that a doc's sample depends on, with the method's own file, which may be another package's."""
        asked = task.name, task.data_hash, task.options.protocol, task.options.main_metric_only
        code = code_digest(Path(__file__).parents[1]), file_digest(Path(inspect.getfile(type(method))))
        steered = type(method).__name__, method.values, method.identity(), method.engine.identity()
        return digest(self._cache.fingerprint, asked, code, steered)

    def _samples(self, task: Task, method: Method, docs: list[Doc]) -> dict[str, Sample]:
        asked = [task.requests(doc) for doc in docs]
        stream = iter(answer(method, [request for requests in asked for request in requests], self._batch_size))
        samples = {}
        for doc, requests in zip(docs, asked, strict=True):
            responses = list(islice(stream, len(requests)))
            outcome = task.score(doc, responses, self._judge)
            plain = [response if isinstance(response, str) else response[0] for response in responses]
            samples[digest(doc)] = Sample(id=doc["id"], case=doc["case"], **outcome._asdict(), responses=plain)
        return samples


def _finished(folder: Path) -> dict[str, Sample]:
    samples: dict[str, Sample] = {}
    for path in sorted(folder.glob("*.json")):
        with suppress(SteeringError):  # What a power cut has damaged is done again.
            samples |= Progress.load(path).entries
    return samples

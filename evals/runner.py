"""Evaluates docs under a method: in chunks that are saved as they finish, and shared out among processes."""

from collections import defaultdict
from itertools import islice
from pathlib import Path
from typing import Any

from tqdm import tqdm

from .answers import answer, batches
from .benchmark import Benchmark, Doc
from .digests import digest
from .judge import Judge
from .kit import Kit
from .method import Method
from .store import Store

Sample = dict[str, Any]  # `id`, `case`, `output`, `metrics` and `responses` of one doc.


class Runner:
    def __init__(self, kit: Kit, folder: Path, batch_size: int) -> None:
        self._kit, self._folder, self._batch_size = kit, folder, batch_size
        self._judge = Judge(lambda: (kit.model, kit.tokenizer))
        self._passing: list[Store] = []

    def evaluate(self, task: Benchmark, method: Method, docs: list[Doc], title: str) -> list[Sample]:
        """In the order of `docs`, and the same in every process."""
        team, options = self._kit.team, task.options
        asked = task.name, task.data_hash, options.protocol, options.main_metric_only
        key = digest(self._kit.fingerprint, asked, type(method).__name__, method.settings, method.identity())
        store, keys = Store(self._folder / key), {doc["id"]: digest(doc) for doc in docs}
        if "port" in method.identity():
            self._passing.append(store)
        done, aimed = team.merged(store.read()), method.by_target(task)
        # Chunks depend on neither the number of processes nor what is done, so even the rounding stays the same.
        chunks = batches(docs, lambda doc: len(doc["prompt"]), self._batch_size, self._kit.model.device)
        pending = [left for chunk in chunks if (left := [doc for doc in chunk if keys[doc["id"]] not in done])]
        finished, mine = len(docs) - sum(map(len, pending)), pending[team.rank :: team.size]
        new: dict[str, Sample] = {}
        total = finished + sum(map(len, mine))
        with tqdm(desc=title, initial=finished, total=total, unit="prompt", disable=team.rank > 0) as bar:
            for chunk in mine:
                served = defaultdict(list)
                for doc in chunk:
                    served[aimed[doc["target"]] if aimed else method].append(doc)
                samples = {keys[one["id"]]: one for group in served.items() for one in self._samples(task, *group)}
                store.add(samples)
                new |= samples
                bar.update(len(chunk))
        done |= team.merged(new)
        return [done[keys[doc["id"]]] for doc in docs]

    def finish(self) -> None:
        """A port may import code that we cannot see change, so its results serve only to resume this run."""
        for store in self._passing:
            store.clear()

    def _samples(self, task: Benchmark, method: Method, docs: list[Doc]) -> list[Sample]:
        asked = [task.requests(doc) for doc in docs]
        stream = iter(answer(method, [request for requests in asked for request in requests], self._batch_size))
        samples = []
        for doc, requests in zip(docs, asked, strict=True):
            responses = list(islice(stream, len(requests)))
            outcome = task.score(doc, responses, self._judge)
            plain = [response if isinstance(response, str) else response[0] for response in responses]
            samples.append({"id": doc["id"], "case": doc["case"], **outcome._asdict(), "responses": plain})
        return samples

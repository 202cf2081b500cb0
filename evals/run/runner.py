"""Evaluates docs under a method: in chunks that are saved as they finish, and spread over the processes."""

import os
import platform
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from steering.engines.engine import Engine
from steering.engines.packed import Openings, PackedEngine
from steering.errors import SteeringError
from steering.memory import busy_gpus, peak_memory
from steering.methods.method import Method
from steering.methods.plugins import is_ours, sources
from steering.storage.cache import Cache, code_digest, digest, file_digest

from ..results.format import Cost, Sample
from ..tasks.judge import Judge
from ..tasks.task import Doc, Task
from .answers import Advance, aim, answer, batches, progress_bar
from .progress import Entries, Entry, Progress, Sources, finished, resumable
from .side_effects import SideEffects


class Runner:
    def __init__(self, cache: Cache, unsteered: Engine, folder: Path, batch_size: int, sources: Sources) -> None:
        self._cache, self._folder, self._batch_size, self._sources = cache, folder, batch_size, sources
        self._judge, self._side_effects = Judge(lambda: (cache.model, cache.tokenizer)), SideEffects(unsteered)
        self._openings = unsteered.openings if isinstance(unsteered, PackedEngine) else Openings()
        self._code: dict[type, list[str]] = {}
        # What a user's code took part in serves only to resume this run, and is to be removed when it has finished.
        self.temporary: set[Path] = set()

    def evaluate(
        self, task: Task, method: Method, docs: list[Doc], title: str = "", *, warm: bool = False
    ) -> tuple[list[Sample], Cost]:
        """In the order of `docs`, and the same in every process. Without a title it shows no progress.

        A method's first answer is slow. With `warm`, one doc is answered before the clock starts.
        """
        aimed, options, is_cold = aim(method, task), task.options, warm
        chat = options.chat, options.template_arguments
        asked = task.name, task.data_hash, options.protocol, options.main_metric_only, chat, options.tuning, task.harm

        def work(steered: Method, docs: list[Doc], advance: Advance) -> list[Entry]:
            nonlocal is_cold
            entries, is_cold = self._answered(task, steered, docs, is_cold, advance), False
            return entries

        entries = self._entries(task, asked, method, docs, lambda doc: aimed.get(doc["target"], method), work, title)
        costs = [entry.cost for entry in entries if entry.cost]
        total = Cost(
            seconds=sum(one.seconds for one in costs),
            peak_bytes=max(one.peak_bytes or 0 for one in costs),
            conditions=digest([one.conditions for one in costs]),
        )
        return [Sample(**dict(entry)) for entry in entries], total

    def side_effects(self, task: Task, method: Method, passages: list[Doc]) -> dict[str, float]:
        """The mean `kl` and `surprisal` of a token. Passages and the task's targets pair up until all have served."""
        aimed = list(aim(method, task).values()) or [method]
        turns = range(max(len(passages), len(aimed)))
        docs = [passages[turn % len(passages)] | {"turn": turn % len(aimed)} for turn in turns]

        def measure(steered: Method, docs: list[Doc], _: Advance) -> list[Entry]:
            sums = zip(docs, self._side_effects.of(steered, docs), strict=True)
            return [Entry(id=doc["id"], case=doc["case"], metrics=each) for doc, each in sums]

        asked = "side effects", task.data_hash, dict(task.targets)
        entries = self._entries(task, asked, method, docs, lambda doc: aimed[doc["turn"]], measure)
        tokens = sum(entry.metrics["tokens"] for entry in entries)
        return {name: sum(entry.metrics[name] for entry in entries) / tokens for name in ("kl", "surprisal")}

    def next_task(self) -> None:
        """No later prompt starts as the earlier ones did."""
        self._openings.clear()

    def code_of(self, kind: type) -> list[str]:
        """A user's class and its neighbours, as they were when the run began."""
        if kind not in self._code:
            self._code[kind] = sorted(map(file_digest, sources(kind)))
        return self._code[kind]

    def _entries(
        self,
        task: Task,
        asked: object,
        method: Method,
        docs: list[Doc],
        method_for: Callable[[Doc], Method],
        work: Callable[[Method, list[Doc], Advance], list[Entry]],
        title: str = "",
    ) -> list[Entry]:
        processes, folder = self._cache.processes, self._folder / self._key(task, asked, method)
        # Chunks depend on neither the number of processes nor what is done, so even the rounding stays the same.
        chunks = list(batches(docs, lambda doc: len(doc["prompt"]), self._batch_size, method.engine.device))

        def do(chunk: list[Doc], advance: Advance = float) -> Entries:
            served = defaultdict(list)
            for doc in chunk:
                served[method_for(doc)].append(doc)
            answered = ((group, work(each, group, advance)) for each, group in served.items())
            return {digest(doc): entry for both in answered for doc, entry in zip(*both, strict=True)}

        def repeat(stored: Entries) -> Entries:
            return do(next(filter(None, ([doc for doc in chunk if digest(doc) in stored] for chunk in chunks)), []))

        is_known = task.is_ours and is_ours(type(method)) and "port" not in method.engine.identity()
        if not is_known:
            self.temporary.add(folder)
        is_served = "server" in method.engine.identity()  # Nothing tells whether a server is still the same.
        stored = finished(folder).values() if is_known else resumable(folder, self._sources, repeat)
        done = processes.merged({key: entry for each in stored for key, entry in each.entries.items()})
        pending = [left for chunk in chunks if (left := [doc for doc in chunk if digest(doc) not in done])]
        count, mine = len(docs) - sum(map(len, pending)), list(processes.own(pending))
        new: Entries = {}
        total, hidden, failures = count + sum(map(len, mine)), not (title and processes.is_first), {}
        try:
            with progress_bar(title, total, count, hidden=hidden) as advance:
                for chunk in mine:
                    entries = do(chunk, advance)
                    if not is_served:
                        Progress(entries=entries, sources={} if is_known else self._sources.imported()).save_in(folder)
                    new |= entries
        except SteeringError as error:  # Every process must hear of it, as the run may go on without this part.
            failures["error"] = error
        for failure in processes.merged(failures).values():
            raise failure
        done |= processes.merged(new)
        return [done[digest(doc)] for doc in docs]

    def _key(self, task: Task, asked: object, method: Method) -> str:
        """Of all that a doc's entry depends on, as far as we can know it."""
        kind = type(method)
        code = code_digest(Path(__file__).parents[1]), self.code_of(kind), self.code_of(type(task))
        # Two files of one folder may each have a class of this name.
        name = Path(getattr(sys.modules.get(kind.__module__), "__file__", None) or "").name, kind.__qualname__
        steered = name, method.values, method.identity(), method.engine.identity()
        return digest(self._cache.fingerprint, asked, code, steered)

    def _answered(self, task: Task, method: Method, docs: list[Doc], is_cold: bool, advance: Advance) -> list[Entry]:
        asked = [task.ask(doc, method) for doc in docs]
        every = [request for requests in asked for request in requests]
        work = partial(answer, method, every, self._batch_size, lambda part: advance(part * len(docs) / len(every)))
        if is_cold:
            answer(method, asked[-1], self._batch_size)
        answers: list[Any] = []
        # The starts of prompts that another row has read cost this row their time, and not the memory that keeps them.
        start, kept = time.perf_counter() + self._openings.seconds_saved, self._openings.size
        peak = peak_memory(lambda: answers.extend(work()))
        peak = peak and peak - kept * (method.engine.device == "cpu")
        # Answers are plain values, so a GPU has finished.
        seconds = time.perf_counter() + self._openings.seconds_saved - start
        cost = Cost(seconds=seconds / len(docs), peak_bytes=peak, conditions=digest(docs, self._batch_size, _machine()))
        stream, entries = iter(answers), []
        for doc, requests in zip(docs, asked, strict=True):
            responses = list(islice(stream, len(requests)))
            outcome = task.score(doc, responses, self._judge)
            plain = [response if isinstance(response, str) else response[0] for response in responses]
            entries.append(Entry(id=doc["id"], case=doc["case"], **outcome._asdict(), responses=plain, cost=cost))
        return entries


def _machine() -> list[object]:
    gpus = list(map(torch.cuda.get_device_name, busy_gpus()))
    return [platform.machine(), os.cpu_count(), torch.get_num_threads(), gpus]

"""The time and the peak memory of some work."""

import time
from collections.abc import Callable
from threading import Event, Thread
from typing import TypeVar

import psutil
import torch

from ..results.format import Cost

T = TypeVar("T")
_SAMPLING_SECONDS = 0.01


def metered(work: Callable[[], T], device: str) -> tuple[T, Cost]:
    """Memory is what PyTorch holds on the GPUs, or elsewhere the process's resident memory. Both include the model."""
    gpus = range(torch.cuda.device_count() if device == "cuda" else 0)
    used = [gpu for gpu in gpus if torch.cuda.memory_allocated(gpu)]
    for gpu in used:
        torch.cuda.reset_peak_memory_stats(gpu)
    process, over = psutil.Process(), Event()
    resident = process.memory_info().rss

    def watch() -> None:
        nonlocal resident
        while not over.wait(_SAMPLING_SECONDS):
            resident = max(resident, process.memory_info().rss)

    watcher, start = Thread(target=watch, daemon=True), time.perf_counter()
    watcher.start()
    try:
        result, seconds = work(), time.perf_counter() - start  # Answers are plain values, so a GPU has finished.
    finally:
        over.set()
        watcher.join()
    return result, Cost(seconds=seconds, peak_bytes=sum(map(torch.cuda.max_memory_allocated, used)) or resident)

"""Benchmark results with chosen scores, for the tests of statistics and reports. As a program, it writes a year."""

import datetime
import json
import sys
from pathlib import Path
from statistics import fmean

import numpy as np

from steering.evals.results.format import FILE, PROMPTS, SAMPLES, Results


def made_up(scores, tasks=("facts",), model="org/small", date=None, values=None, **fields):
    """`scores` go by method, then by metric, and `values` are the settings by method."""
    by_case = {
        method: {metric: {str(case): float(score) for case, score in enumerate(each)} for metric, each in own.items()}
        for method, own in scores.items()
    }
    rows = [
        {"task": task, "method": method, "metric": metric, "value": fmean(each.values()), "n": len(each)}
        | {"share": "log" not in metric, "lower_is_better": "perplexity" in metric, "difference": None, "paper": None}
        for task in tasks
        for method, own in by_case.items()
        for metric, each in own.items()
    ]
    used = {"origin": "given", "given": [], "inputs": {}, "trials": []}
    data = {"data": "facts.csv", "data_hash": "d", "prompts_hash": "p", "cases": rows[0]["n"], "notes": []}
    return Results(
        model={"name": model, "revision": None, "hash": "h", "dtype": "float32", "device": "cpu"},
        protocol="default",
        versions={"torch": "2.13.0"},
        tasks=dict.fromkeys(tasks, data),
        settings={task: {name: used | {"values": (values or {}).get(name, {})} for name in scores} for task in tasks},
        rows=rows,
        scores=dict.fromkeys(tasks, by_case),
        run=date and {"date": f"{date}T03:00:00Z", "command": "steering bench --config nightly.yaml"},
        **fields,
    )


def store(results, folder, prompt="😀 Ann lives in Oslo. Where?", span=(15, 19)):
    """As `steering bench` would."""
    results.save(folder / FILE)
    prompts, samples = [], []
    for task, methods in results.scores.items():
        cases = [str(case) for case in range(results.tasks[task].cases)]
        prompts += [{"task": task, "id": case, "prompt": prompt, "spans": [span], "target": "Oslo"} for case in cases]
        for method, metrics in methods.items():
            for case in cases:
                own = {metric: each[case] for metric, each in metrics.items()}
                output = "Oslo" if next(iter(own.values())) else "Rome"
                samples.append(
                    {"task": task, "method": method, "id": case, "case": case, "output": output, "metrics": own}
                )
    for name, lines in ((PROMPTS, prompts), (SAMPLES, samples)):
        (folder / name).write_text("".join(json.dumps(line) + "\n" for line in lines))
    return folder


def store_year(folder):
    """365 runs of 4 tasks, 7 methods, 2 metrics and 100 cases. All scores are noisy, and one method falls once."""
    rng, tasks, methods = np.random.default_rng(0), "abcd", ["vanilla", *"uvwxyz"]
    difficulty, surprise = rng.random(100), rng.gamma(2, 1, 100)
    point = {"settings": {}, "effect": {"value": 0.5, "n": 32, "low": 0.3, "high": 0.7}, "perplexity": 30}
    tradeoffs = {method: [point | {"strength": at, "kl": at / 9} for at in (0.5, 1, 2, 4)] for method in methods}
    for day in range(365):
        skills = {method: 0.35 + 0.09 * place * (method != "z" or day < 250) for place, method in enumerate(methods)}
        scores = {
            method: {
                "accuracy": rng.normal(difficulty, 0.02) < skill,
                "log_probability": -surprise * rng.normal(1, 0.02, 100),
            }
            for method, skill in skills.items()
        }
        date = datetime.date(2026, 1, 1) + datetime.timedelta(day)
        store(made_up(scores, tasks, date=date, tradeoffs=dict.fromkeys(tasks, tradeoffs)), folder / str(date))


if __name__ == "__main__":
    store_year(Path(sys.argv[1]))

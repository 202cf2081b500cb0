"""`results.json`."""

import math
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, Field, FiniteFloat, model_validator

from steering.io.documents import Document

FILE, BASELINE = "results.json", "vanilla"

Origin = Literal["paper", "ours", "tuned", "untuned", "given"]
Scores = dict[str, dict[str, float]]  # By metric, then by case.


class Estimate(BaseModel):
    """A mean over cases with its 95% interval. With one case, `stderr` and the bounds are null."""

    value: FiniteFloat
    stderr: float | None = None
    n: int
    low: float | None = None
    high: float | None = None


class Row(Estimate, validate_by_name=True):
    """One metric of one method on one task."""

    task: str
    method: str
    metric: str
    is_fraction: bool = Field(alias="share")
    difference: Estimate | None  # From the baseline, on the same cases.
    paper: float | None
    lower_is_better: bool = Field(False, exclude_if=lambda lower: not lower)

    @property
    def name(self) -> str:
        return f"{self.metric} of {self.method} on {self.task}"


class ModelUsed(BaseModel):
    name: str
    revision: str | None
    hash: str
    dtype: str
    device: str


class DataUsed(BaseModel):
    data: str
    data_hash: str
    prompts_hash: str
    cases: int
    notes: list[str]


class Trial(BaseModel):
    settings: dict[str, Any]
    score: float


class SettingsUsed(BaseModel):
    origin: Origin
    values: dict[str, Any]
    given: list[str]
    inputs: dict[str, Any]
    trials: list[Trial]


class Sample(BaseModel):
    """What a method gave for one doc."""

    id: str
    case: str
    output: str = ""
    metrics: dict[str, float]
    responses: list[float | str] = []


class Results(Document):
    """A run of `steering bench`. `settings` and `scores` go by task, then by method."""

    format: Literal["steering-results"] = "steering-results"
    version: int = 1
    model: ModelUsed
    protocol: str
    versions: dict[str, str]
    tasks: dict[str, DataUsed]
    settings: dict[str, dict[str, SettingsUsed]]
    rows: list[Row] = Field(min_length=1)
    scores: dict[str, dict[str, Scores]]

    remedy = "run `steering bench` again"

    @classmethod
    def load(cls, path: Path) -> Self:
        """From the file, or from the folder that holds it."""
        return super().load(path / FILE if path.is_dir() else path)

    def scores_of(self, row: Row) -> dict[str, float]:
        return self.scores.get(row.task, {}).get(row.method, {}).get(row.metric, {})

    @model_validator(mode="after")
    def _rows_follow_from_scores(self) -> Self:
        for row in self.rows:
            values = self.scores_of(row).values() if row.task in self.tasks else []
            if not values or not math.isclose(sum(values) / len(values), row.value, abs_tol=1e-9):
                raise ValueError(f"its rows and scores disagree on {row.name}")
        return self

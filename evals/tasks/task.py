"""What every task provides. It knows no model and no harness, so `steering bench` and `lm_eval` share it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from steering.engines.encoding import Prompt
from steering.errors import SteeringError
from steering.io.files import Record
from steering.methods.method import Method, known
from steering.storage.cache import digest

from ..readers.sources import SAMPLE, Source

if TYPE_CHECKING:
    from .judge import Judge

LIKELIHOOD, FIRST_TOKEN, GENERATE = "loglikelihood", "first_token_loglikelihood", "generate_until"
TEST, VALIDATION = "test", "validation"

# A case is one checked record, with an `id`. It is the unit of every statistic.
Case = dict[str, Any]
# A case gives one or more docs, each with `id`, `case`, `prompt`, `spans` and `target`, the ideal continuation.
Doc = dict[str, Any]


@dataclass(frozen=True)
class TaskOptions:
    data: str | None = None
    protocol: str = "default"
    main_metric_only: bool = False
    positions: Sequence[int] | None = None
    highlight: str = "middle"

    def __post_init__(self) -> None:
        known(self.protocol, ("default", "released"), "protocol")
        known(self.highlight, ("middle", "gold"), "highlight")

    @property
    def released(self) -> bool:
        return self.protocol == "released"


class Request(NamedTuple):
    kind: str  # The name of the lm-eval model's method that answers it.
    prompt: Prompt
    argument: Any  # The continuation to score, or the settings of a generation.


def generation(prompt: Prompt, new_tokens: int) -> Request:
    # Some models' own settings ask for a repetition penalty, which is not greedy decoding.
    settings = {"until": [], "max_gen_toks": new_tokens, "do_sample": False, "repetition_penalty": 1.0}
    return Request(GENERATE, prompt, settings)


class Outcome(NamedTuple):
    output: str
    metrics: dict[str, float]  # Without those that are undefined for this doc.


class Task(ABC):
    name: ClassVar[str]
    source: ClassVar[Source]
    gives: ClassVar[str] = "spans"  # Or "classes": what a method may need.
    targets: ClassVar[Mapping[str, str]] = {}  # For docs that are steered toward a class: by their `target`, its name.
    # What `--methods all` runs. Installing another method does not change it.
    methods: ClassVar[tuple[str, ...]] = ("vanilla", "marked", "pasta", "spa", "seka", "prism", "prism_v")
    metrics: tuple[str, ...]  # Higher is better. The first is the main one, which tuning raises.
    not_fractions: ClassVar[tuple[str, ...]] = ()
    lower_is_better: ClassVar[tuple[str, ...]] = ()  # The exceptions among the metrics.
    in_all: ClassVar[bool] = True  # Whether `--tasks all` runs it.

    def __init__(self, options: TaskOptions) -> None:
        self.options = options
        self.notes: list[str] = []
        self.classes: dict[str, list[str]] = {}  # Labelled texts to learn from.
        self.like_the_paper = True
        if options.data == SAMPLE:
            self.depart("A small model-written sample, for trying the command: these results measure nothing.")
        self.origin, records = self.source.read(options.data)
        self.cases = self.parse(records)
        self.data_hash = digest(self.cases)
        self.splits = self.split()

    @abstractmethod
    def parse(self, records: list[Record]) -> list[Case]: ...

    @abstractmethod
    def documents(self, case: Case) -> list[Doc]: ...

    @abstractmethod
    def requests(self, doc: Doc) -> list[Request]: ...

    @abstractmethod
    def score(self, doc: Doc, responses: list[Any], judge: "Judge") -> Outcome: ...

    @classmethod
    def suits(cls, method: type[Method]) -> bool:
        return method.needs in (None, cls.gives)

    def measure(self, method: Method) -> dict[str, dict[str, float]]:
        """Metrics that need no prompt, for cases of their own. Every process calls it."""
        return {}

    def split(self) -> dict[str, list[Case]]:
        """For a source with no validation split of its own."""
        self.notes.append("Every fifth record is for validation, and the rest are for testing.")
        return {VALIDATION: self.cases[4::5], TEST: [case for row, case in enumerate(self.cases) if row % 5 != 4]}

    def docs(self, split: str, limit: int | None = None) -> list[Doc]:
        if not self.splits[split]:
            raise SteeringError(f"{self.origin} has no {split} cases for {self.name}; give more data")
        return [doc for case in self.splits[split][:limit] for doc in self.documents(case)]

    def depart(self, note: str) -> None:
        """Record why the paper's numbers do not belong beside these."""
        self.notes.append(note)
        self.like_the_paper = False

    def choices(self, prompt: Prompt, labels: Sequence[str]) -> list[Request]:
        """As many requests for each label, for `best_of` to fold."""
        if not self.options.released:
            return [Request(LIKELIHOOD, prompt, f" {label}") for label in labels]
        casings = str.lower, str.capitalize, str.upper
        return [Request(FIRST_TOKEN, prompt, casing(label)) for label in labels for casing in casings]

    def best_of(self, responses: Sequence[tuple[float, bool]]) -> list[float]:
        """Each label's log-probability."""
        size = 3 if self.options.released else 1
        return [max(score for score, _ in responses[at : at + size]) for at in range(0, len(responses), size)]


def make_doc(case: Case, before: str, span: str, after: str, target: str, **extra: Any) -> Doc:
    place = {"prompt": before + span + after, "spans": [[len(before), len(before) + len(span)]]}
    return {"id": str(case["id"]), "case": str(case["id"]), **place, "target": target, **extra}

"""The tasks by name. Each has a module and, for lm-eval, a YAML file."""

from .biasbios import BiasBios
from .counterfact import CounterFact
from .goemotions import GoEmotions
from .lost_in_the_middle import LostInTheMiddle
from .pronoun_change import PronounChange
from .task import Task

TASKS: dict[str, type[Task]] = {
    task.name: task for task in (CounterFact, BiasBios, PronounChange, LostInTheMiddle, GoEmotions)
}

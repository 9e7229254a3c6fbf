"""The defaults of each registered id, and the conversion of keyword options to a problem and a reward."""

from collections.abc import Iterable
from dataclasses import dataclass, field, fields, replace
from difflib import get_close_matches
from numbers import Integral
from os import PathLike
from pathlib import Path
from types import NoneType
from typing import TYPE_CHECKING, Any, get_args

from ..errors import InputError
from ..problem.problem import Problem
from ..settings import ProblemSettings, RewardSettings
from ..settings.migration import VERSION_1_PROBLEM_OPTIONS
from ..settings.reward import get_assay_reward_settings
from .planted import planted_problem

if TYPE_CHECKING:
    from ..data import Source

type Data = Problem | Source

REWARD_OPTIONS = {option.name for option in fields(RewardSettings)}
REQUIRED_REWARD_OPTIONS = [
    option.name for option in fields(RewardSettings) if NoneType not in get_args(option.type)
]
PROBLEM_OPTIONS = {option.name for option in fields(ProblemSettings)}


@dataclass(frozen=True)
class Task:
    """The defaults of one registered id. A change to any of them requires a new id."""

    max_cycles: int = 1
    is_assay: bool = False
    """Use train.py's reward, the extended observation and an empty start panel."""
    default_size: int | None = None
    """The size for data that has none."""
    reward_options: dict[str, Any] = field(default_factory=dict)
    """Fields of `RewardSettings`."""
    problem_options: dict[str, Any] = field(default_factory=dict)
    """Fields of `ProblemSettings`, for data that is not yet prepared."""

    def load_problem(self, data: Data, options: dict[str, Any]) -> Problem:
        """Return the problem for `data`, under the fields of `ProblemSettings` in `options`."""
        options = {name: value for name, value in options.items() if name in PROBLEM_OPTIONS}
        if data is None and self is TASKS["Planted-v0"]:
            data = planted_problem()
        elif isinstance(data, str | PathLike) and Path(data).suffix == ".npz":
            data = Problem.load(data)
        if self.default_size and options.get("size") is None and options.get("add") is None:
            has_size = isinstance(data, Problem) and data.settings.order_size is not None
            options["size"] = data.settings.size if has_size else self.default_size  # type: ignore[union-attr]
        if not isinstance(data, Problem):
            from ..problem.preparation import prepare  # A prepared problem skips a second of imports.

            return prepare(data, **self.problem_options | options)
        if unsupported := sorted(options.keys() - REWARD_OPTIONS - {"size"}):
            raise InputError(f"a prepared problem cannot take {', '.join(unsupported)}: pass it to prepare()")
        size = options.get("size", data.settings.size)
        if isinstance(size, int) and size > len(data.genes):
            raise InputError(f"size ({size}) exceeds the prepared problem's {len(data.genes)} genes")
        return (
            data if size == data.settings.size else replace(data, settings=replace(data.settings, size=size))
        )

    def get_reward_settings(self, size: int | None, options: dict[str, Any]) -> RewardSettings:
        """Return the reward for panels of `size` genes, under the fields of `RewardSettings` in `options`."""
        assay_settings = get_assay_reward_settings(size)
        changes = {name: value for name, value in options.items() if name in REWARD_OPTIONS}
        for name in REQUIRED_REWARD_OPTIONS:
            if changes.get(name, 0) is None:
                raise InputError(f"{name} cannot be None")
        return replace(assay_settings if self.is_assay else RewardSettings(), **self.reward_options | changes)


TASKS = {
    "GenePanel-v0": Task(max_cycles=20, problem_options=VERSION_1_PROBLEM_OPTIONS),
    "Planted-v0": Task(
        reward_options={"alpha": 1, "subsample": 1}, problem_options=VERSION_1_PROBLEM_OPTIONS
    ),
    "AssayPanel-v0": Task(is_assay=True),
    "SequentialPanel-v0": Task(is_assay=True, default_size=20),
}


def check_names(names: Iterable[str], valid_names: Iterable[str], description: str) -> None:
    """Raise `InputError` for a name outside `valid_names`, and suggest the closest valid one."""
    valid_names = sorted(valid_names)
    for name in names:
        if name not in valid_names:
            matches = get_close_matches(str(name), valid_names, 1, cutoff=0.75)
            hint = f"did you mean {matches[0]}?" if matches else f"expected one of {', '.join(valid_names)}"
            raise InputError(f"unknown {description} {name}: {hint}")


def check_count(name: str, value: Any, minimum: int = 1) -> None:
    """Raise `InputError` unless `value` is an integer of at least `minimum`."""
    if not isinstance(value, Integral) or int(value) < minimum:
        raise InputError(f"{name} must be an integer of at least {minimum}, not {value!r}")

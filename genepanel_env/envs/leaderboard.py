"""Evaluate an algorithm on a benchmark suite, under a budget of reward calls."""

import hashlib
import json
import logging
import re
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any, Literal, cast

import gymnasium
import numpy as np
import pandas as pd
import pettingzoo

from ..errors import InputError
from ..problem.problem import Problem
from ..problem.reward import CellSample, Reward, Trial
from ..settings.reward import get_assay_reward_settings
from ..utils.files import atomic_write, check_writable
from .core import BudgetSpent, CallBudget
from .features import COLUMNS
from .suite import load_suite
from .tasks import check_count, check_names

logger = logging.getLogger(__name__)

ASSAY_ID, SEQUENTIAL_ID = "genepanel/AssayPanel-v0", "genepanel/SequentialPanel-v0"
RUN_OPTIONS = ("autoreset_mode", "difference_rewards", "max_candidates", "max_cycles", "reward_mode")
"""The environment options that leave the problem and its reward unchanged."""
RESULT_FORMAT_VERSION = 1
CHECKPOINT_COUNT, EVALUATION_DRAWS, RANDOM_PANEL_COUNT, BOOTSTRAP_SAMPLES = 8, 8, 64, 5000
EVALUATION_SEED = 2**31
"""Above the seed of any episode's cell sample."""


class BenchmarkRun:
    """What an algorithm receives: one problem, one seed, and environments that share one budget.

    Parameters
    ----------
    problem
        The problem to solve.
    budget
        Maximum number of reward calls.
    seed
        The seed for all of the algorithm's random numbers.
    threads
        Threads that score a batch of panels. The default is all cores.

    Attributes
    ----------
    budget
        A `CallBudget`, with `limit` and `calls`.
    rng
        A NumPy generator seeded with `seed`.
    reward_settings
        The `RewardSettings` of `AssayPanel-v0` for this problem.
    """

    def __init__(self, problem: Problem, budget: int, seed: int, threads: int | None = None) -> None:
        self.problem, self.budget, self.seed, self.threads = problem, CallBudget(budget), seed, threads
        self.rng = np.random.default_rng(seed)
        self.reward_settings = get_assay_reward_settings(problem.settings.order_size)

    def make(self, env_id: str = ASSAY_ID, **options: Any) -> gymnasium.Env:
        """Create a Gymnasium environment on the problem.

        Parameters
        ----------
        env_id
            "genepanel/AssayPanel-v0" or "genepanel/SequentialPanel-v0".
        **options
            `difference_rewards`, `max_candidates`, `max_cycles` or `reward_mode`.

        Returns
        -------
        gymnasium.Env
        """
        return gymnasium.make(env_id, **self._complete_options(env_id, options))

    def make_vec(
        self, env_id: str = ASSAY_ID, num_envs: int = 1, **options: Any
    ) -> gymnasium.vector.VectorEnv:
        """Create a native vector environment on the problem.

        Parameters
        ----------
        env_id, **options
            As for `make`, and `autoreset_mode`.
        num_envs
            Number of copies.

        Returns
        -------
        gymnasium.vector.VectorEnv
        """
        return gymnasium.make_vec(env_id, num_envs, **self._complete_options(env_id, options))

    def make_parallel(self, **options: Any) -> pettingzoo.ParallelEnv:
        """Create the PettingZoo parallel environment of `AssayPanel-v0` on the problem.

        Parameters
        ----------
        **options
            As for `make`.

        Returns
        -------
        pettingzoo.ParallelEnv
        """
        return pettingzoo.make("parallel", ASSAY_ID, **self._complete_options(ASSAY_ID, options))

    def _complete_options(self, env_id: str, options: dict[str, Any]) -> dict[str, Any]:
        check_names([env_id], (ASSAY_ID, SEQUENTIAL_ID), "benchmark env_id")
        check_names(options, RUN_OPTIONS, "benchmark option")
        return options | {"data": self.problem, "budget": self.budget, "threads": self.threads}


def build_panel(env: gymnasium.Env, policy: Callable[[np.ndarray, np.ndarray], Any]) -> np.ndarray:
    """Run a policy for one episode of `SequentialPanel-v0`, and return its panel.

    The last action is added to the panel without a step, so a terminal reward costs no reward call.

    Parameters
    ----------
    env
        The environment, which is reset with seed 0.
    policy
        Takes the observation and the boolean action mask, and returns a valid action.

    Returns
    -------
    numpy.ndarray
        A mask of shape `(problem.n_candidates,)`.
    """
    observation, info = env.reset(seed=0)
    episode = env.get_wrapper_attr("episode")
    for _ in range(episode.problem.constraints.selection_count - 1):
        observation, _, _, _, info = env.step(policy(observation, info["action_mask"] == 1))
    action, mask = policy(observation, info["action_mask"] == 1), info["action_mask"]
    if not mask[action]:
        raise InputError(f"policy returned the masked action {action}")
    return episode.panel | (np.arange(len(episode.panel)) == action)


def select_forward(run: BenchmarkRun) -> np.ndarray:
    """Add the gene with the highest closed-form gain in each step. This is the algorithm that scores 1.

    Parameters
    ----------
    run
        The problem. No reward call is charged.

    Returns
    -------
    numpy.ndarray
        A mask of shape `(problem.n_candidates,)`.
    """

    def select_action(observation: np.ndarray, mask: np.ndarray) -> int:
        return int(np.where(mask, observation.reshape(len(mask), -1)[:, COLUMNS["gain"]], -1).argmax())

    return build_panel(run.make(SEQUENTIAL_ID), select_action)


def evaluate_algorithm(
    algorithm: Callable[..., Any],
    suite: str | Mapping[str, Problem] = "generated-v0",
    *,
    name: str | None = None,
    parameters: Mapping[str, Any] | None = None,
    budget: int = 320,
    seeds: int | Iterable[int] = 5,
    start: Literal["warm", "cold"] = "warm",
    output_directory: str | PathLike | None = None,
    threads: int | None = None,
) -> pd.DataFrame:
    """Run an algorithm on each test problem with each seed, and score the panels that it recommends.

    Parameters
    ----------
    algorithm
        Called as `algorithm(run, **parameters)` with a `BenchmarkRun`. It returns a panel (a mask or gene
        names), or is a generator that yields its current recommendation, and may return a final one.
        `BudgetSpent` ends a generator.
    suite
        The name of a suite, whose test split is used, or problems by name. Each problem must have a size.
    name
        The algorithm's name in the results. The default is its `__name__`.
    parameters
        Keyword arguments of `algorithm`, of JSON types.
    budget
        Maximum number of reward calls in each run.
    seeds
        The seeds, or their number.
    start
        "warm" leaves the priors in each problem. "cold" removes them.
    output_directory
        If given, each finished run is stored there as JSON. A stored run with the same name, parameters,
        problem, reward settings, budget, start and seed is reused, so change `name` when the code changes.
    threads
        Threads that score a batch of panels. The default is all cores.

    Returns
    -------
    pandas.DataFrame
        One row for each problem and seed: `algorithm`, `parameters`, `start`, `budget`, `instance`, `seed`,
        the final panel's `genes`, mean `reward` and normalized `score`, the `score_curve` after each eighth
        of the budget, the `calls` used, and the algorithm's `cpu_seconds`.
    """
    name = name or getattr(algorithm, "__name__", None)
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w .+-]*", name):
        raise InputError(f"pass name=, of letters, digits, spaces and _.+-; the algorithm's name is {name!r}")
    check_count("budget", budget)
    check_names([start], ("warm", "cold"), "start")
    if not isinstance(seeds, Iterable):
        check_count("seeds", seeds)
        seeds = range(seeds)
    seeds = list(dict.fromkeys(map(int, seeds)))
    try:
        parameters = dict(parameters or {})
        json.dumps(parameters)
    except TypeError as error:
        raise InputError(f"parameters must be a dict of JSON types: {error}") from error
    if output_directory is not None:
        check_writable(Path(output_directory))
    problems = load_suite(suite, "test") if isinstance(suite, str) else suite
    if not isinstance(problems, Mapping):
        raise InputError(f"suite must be a suite's name or a dict of problems, not a {type(suite).__name__}")
    scorers = {instance: _PanelScorer(instance, problem, threads) for instance, problem in problems.items()}

    results = []
    for instance, scorer in scorers.items():
        problem = scorer.problem if start == "warm" else _remove_priors(scorer.problem)
        for seed in seeds:
            result = {"algorithm": name, "parameters": parameters, "start": start, "budget": int(budget)}
            result |= {"instance": instance, "seed": seed}
            key = json.dumps([RESULT_FORMAT_VERSION, scorer.fingerprint, result], sort_keys=True)
            filename = f"{hashlib.sha256(key.encode()).hexdigest()[:16]}.json"
            path = None if output_directory is None else Path(output_directory, name, filename)
            if path and path.exists():
                result = _read_result(path)
            else:
                run = BenchmarkRun(problem, budget, seed, threads)
                result |= scorer.score_run(run, lambda run: algorithm(run, **parameters))
                logger.info(f"{name} on {instance}, {start} start, seed {seed}: score {result['score']:.3f}")
                if path:
                    _write_result(result, path)
            results.append(result)
    return pd.DataFrame(results)


def summarize_results(
    results: pd.DataFrame, column: str = "score", by: str | Sequence[str] = "algorithm"
) -> pd.DataFrame:
    """Compute interquartile means with 95% stratified bootstrap intervals.

    Seeds are resampled with replacement within each instance, so an interval shows the variation between
    runs on these problems, not the variation between problems.

    Parameters
    ----------
    results
        One or more concatenated results of `evaluate_algorithm`.
    column
        The column to summarize.
    by
        The columns that identify a row of the summary.

    Returns
    -------
    pandas.DataFrame
        `iqm`, `lower`, `upper` and `runs` for each group, highest `iqm` first. The interval is NaN if an
        instance has only one seed.
    """
    keys = [by] if isinstance(by, str) else list(by)
    check_names([column, *keys], results.columns, "column")
    if results.duplicated([*keys, "instance", "seed"]).any():
        raise InputError(f"results repeat an instance and seed within by={keys}: add the column that differs")
    rows = []
    for key, group in results.groupby(keys):
        strata = [runs[column].to_numpy(float) for _, runs in group.sort_values("seed").groupby("instance")]
        rng = np.random.default_rng(0)
        samples = np.hstack([rng.choice(values, (BOOTSTRAP_SAMPLES, len(values))) for values in strata])
        interval = np.quantile(_compute_iqm(samples), [0.025, 0.975])
        lower, upper = interval if min(map(len, strata)) > 1 else (np.nan, np.nan)
        rows.append((*key, _compute_iqm(np.concatenate(strata)), lower, upper, len(group)))
    summary = pd.DataFrame(rows, columns=[*keys, "iqm", "lower", "upper", "runs"])
    return summary.set_index(keys).sort_values("iqm", ascending=False)


class _PanelScorer:
    """Scores recommended panels outside the budget, on fixed cell samples that no episode can draw."""

    def __init__(self, name: str, problem: Problem, threads: int | None) -> None:
        if problem.settings.order_size is None:
            raise InputError(f"problem {name} has no size: pass size to prepare()")
        self.name, self.problem = name, problem
        self.settings = get_assay_reward_settings(problem.settings.order_size)
        self.reward = Reward(problem, self.settings, threads)
        self.samples = [
            CellSample(problem, self.settings, EVALUATION_SEED + i) for i in range(EVALUATION_DRAWS)
        ]
        self.mean_rewards: dict[bytes, float] = {}

    @cached_property
    def fingerprint(self) -> str:
        problem = self.problem
        priors = {name: genes.tolist() for name, genes in problem.priors.items()}
        digest = hashlib.sha256(repr((asdict(self.settings), asdict(problem.settings), priors)).encode())
        for array in (problem.counts, problem.references, problem.held_out):
            digest.update(array.tobytes())
        return digest.hexdigest()

    def compute_reference_rewards(self) -> tuple[float, float]:
        """Return the mean rewards of random panels and of forward selection."""
        problem, rng = self.problem, np.random.default_rng(EVALUATION_SEED)
        panels = map(problem.constraints.choose, rng.random((RANDOM_PANEL_COUNT, problem.n_candidates)))
        trials = [Trial(panel, self.samples[index % EVALUATION_DRAWS]) for index, panel in enumerate(panels)]
        random_reward = float(np.mean([score["reward"] for score in self.reward(trials)]))
        forward_reward = self.compute_mean_reward(select_forward(BenchmarkRun(problem, 1, 0)))
        if forward_reward <= random_reward + 1e-6:
            raise InputError(
                f"problem {self.name} cannot be normalized: forward selection does not beat random"
            )
        return random_reward, forward_reward

    def compute_mean_reward(self, panel: np.ndarray) -> float:
        if (key := panel.tobytes()) not in self.mean_rewards:
            scores = self.reward([Trial(panel, sample) for sample in self.samples])
            self.mean_rewards[key] = float(np.mean([score["reward"] for score in scores]))
        return self.mean_rewards[key]

    def score_run(self, run: BenchmarkRun, algorithm: Callable[[BenchmarkRun], Any]) -> dict[str, Any]:
        if "reference_rewards" not in self.problem.cache:
            self.problem.cache["reference_rewards"] = self.compute_reference_rewards()
        random_reward, forward_reward = self.problem.cache["reference_rewards"]
        panels: dict[int, np.ndarray] = {}  # The last recommendation at each number of calls.
        start_time = time.process_time()
        with suppress(BudgetSpent):
            for panel in _iterate_recommendations(algorithm(run)):
                panels[run.budget.calls] = self._check_panel(panel)
        cpu_seconds = time.process_time() - start_time
        if not panels:
            raise InputError(
                "the algorithm recommended no panel within the budget: return or yield one before BudgetSpent"
            )
        rewards = [random_reward] * CHECKPOINT_COUNT
        for index in range(CHECKPOINT_COUNT):
            limit = (run.budget.limit or 0) * (index + 1) / CHECKPOINT_COUNT
            if earlier_calls := [calls for calls in panels if calls <= limit]:
                rewards[index] = self.compute_mean_reward(panels[max(earlier_calls)])
        scores = [(reward - random_reward) / (forward_reward - random_reward) for reward in rewards]
        return {
            "score": scores[-1],
            "reward": rewards[-1],
            "calls": run.budget.calls,
            "cpu_seconds": cpu_seconds,
            "score_curve": scores,
            "genes": self.problem.names(panels[max(panels)]),
        }

    def _check_panel(self, panel: Any) -> np.ndarray:
        mask = self.problem.to_mask(panel)
        if not self.problem.constraints.allows(mask):
            raise InputError(
                f"the algorithm recommended {len(self.problem.names(mask))} genes for {self.name},"
                f" which breaks size={self.problem.settings.order_size} or another constraint:"
                " use problem.constraints.choose"
            )
        return mask


def _iterate_recommendations(output: Any) -> Iterator[Any]:
    """Yield an algorithm's panels: those that it yields, and then any that it returns."""
    if isinstance(output, Iterator):
        output = yield from cast(Generator[Any, None, Any], output)
    if output is not None:
        yield output


def _remove_priors(problem: Problem) -> Problem:
    origins = problem.genes["origin"].where(problem.genes["fixed"], "")  # An origin names the gene's priors.
    return replace(problem, priors={}, genes=problem.genes.assign(origin=origins))


def _write_result(result: dict[str, Any], path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as file:
        file.write(json.dumps({"format_version": RESULT_FORMAT_VERSION} | result).encode())


def _read_result(path: Path) -> dict[str, Any]:
    try:
        result = json.loads(path.read_bytes())
        del result["format_version"]
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is corrupt: delete it to repeat that run") from error
    return result


def _compute_iqm(values: np.ndarray) -> np.ndarray:
    """The mean of the middle half along the last axis."""
    from scipy import stats  # Imported late, because it takes as long as the rest of `envs`.

    return stats.trim_mean(values, 0.25, axis=-1)

"""The dynamics of the decision process, on arrays. Every environment is an adapter over them."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from os import PathLike
from typing import Any

import numpy as np
from gymnasium import spaces

from ..errors import InputError
from ..problem.constraints import Constraints
from ..problem.problem import Problem
from ..problem.reward import BatchReward, CellSample, CustomReward, Reward, Trial
from ..settings import RewardSettings
from ..utils.arrays import use_one_blas_thread
from ..utils.parallel import thread_map
from .features import ExtendedObserver, ObservationCache, Observer
from .tasks import PROBLEM_OPTIONS, REWARD_OPTIONS, TASKS, Data, check_count, check_names

Info = dict[str, Any]
Score = dict[str, float]
RENDER_MODES = ["ansi", "human", "rgb_array"]
RESET_OPTIONS = ("instance", "panel")


class BudgetSpent(InputError):
    """A step needs more reward calls than `budget` has left. The step was not taken."""


@dataclass
class CallBudget:
    """A counter of reward calls. Environments of one process that receive it as `budget` share it.

    Parameters
    ----------
    limit
        Maximum number of reward calls. If None, calls are only counted.
    calls
        Number of reward calls so far.
    """

    limit: int | None = None
    calls: int = 0

    def __post_init__(self) -> None:
        if self.limit is not None:
            check_count("budget", self.limit)

    def charge(self, call_count: int) -> None:
        """Count reward calls, or count none and raise `BudgetSpent`.

        Parameters
        ----------
        call_count
            Number of panels to be scored.
        """
        if self.limit is not None and self.calls + call_count > self.limit:
            raise BudgetSpent(
                f"this step needs {call_count:,} of the budget's {self.limit:,} reward calls,"
                f" and {self.limit - self.calls:,} are left"
            )
        self.calls += call_count


@dataclass(eq=False)
class Instance:
    """One problem of an environment, with its reward and observer."""

    index: int
    problem: Problem
    constraints: Constraints
    settings: RewardSettings
    reward: BatchReward
    observer: Observer
    _sample: CellSample | None = None

    def get_sample(self, seed: int) -> CellSample:
        """Return the cell sample for `seed`. Consecutive calls with one seed share its cached arrays."""
        if self._sample is None or self._sample.seed != seed:
            self._sample = CellSample(self.problem, self.settings, seed)
        return self._sample


@dataclass
class Episode:
    """The mutable state of one episode."""

    instance: Instance
    rng: np.random.Generator
    sample: CellSample
    panel: np.ndarray
    """Mask of shape `(problem.n_candidates,)`, without padding."""
    steps: int = 0
    episode_return: float = 0.0
    observation_cache: ObservationCache = field(default_factory=ObservationCache)
    completion: np.ndarray | None = None
    """In a constrained sequential episode, the indices of a feasible full panel that contains `panel`."""

    @property
    def problem(self) -> Problem:
        return self.instance.problem


class EnvCore:
    """Problems, a reward and an episode length. It stores no episode, so many episodes can share it.

    Every environment passes its keyword arguments to this class, and exposes it as `game`.
    `GenePanelEnv` documents them.
    """

    def __init__(
        self,
        data: Data = None,
        *,
        instances: Iterable[Data] | Mapping[str, Data] | None = None,
        max_candidates: int | None = None,
        task: str = "GenePanel-v0",
        max_cycles: int | None = None,
        reward: Callable[[Trial], float] | None = None,
        difference_rewards: bool = False,
        budget: int | CallBudget | None = None,
        render_mode: str | None = None,
        threads: int | None = None,
        device: str = "cpu",
        **options: Any,
    ) -> None:
        check_names([task], TASKS, "task")
        check_names(options, REWARD_OPTIONS | PROBLEM_OPTIONS | CORE_OPTIONS, "option")
        check_names([render_mode] if render_mode is not None else [], RENDER_MODES, "render_mode")
        for name, count in {
            "max_cycles": max_cycles,
            "max_candidates": max_candidates,
            "threads": threads,
        }.items():
            if count is not None:
                check_count(name, count)
        if not (reward is None or callable(reward)):
            raise InputError(f"reward must be a function of a Trial, not {reward!r}")
        self.task, self.threads = TASKS[task], threads
        self.max_cycles = max_cycles or self.task.max_cycles
        self.render_mode, self.difference_rewards = render_mode, difference_rewards
        self.budget = budget if isinstance(budget, CallBudget) else CallBudget(budget)
        self._reports_instance = instances is not None

        problems = [self.task.load_problem(source, options) for source in _list_sources(data, instances)]
        candidate_count = max(problem.n_candidates for problem in problems)
        self.n_agents = max_candidates or candidate_count
        if self.n_agents < candidate_count:
            raise InputError(
                f"max_candidates ({self.n_agents}) is below a problem's {candidate_count} candidates"
            )
        custom_reward = None if reward is None else CustomReward(reward)
        self.instances: list[Instance] = []
        for index, problem in enumerate(problems):
            settings = self.task.get_reward_settings(problem.settings.order_size, options)
            builtin_reward = Reward(problem, settings, threads, device)
            observer = (
                ExtendedObserver(problem, self.n_agents, builtin_reward)
                if self.task.is_assay
                else Observer(problem, self.n_agents)
            )
            self.instances.append(
                Instance(
                    index, problem, problem.constraints, settings, custom_reward or builtin_reward, observer
                )
            )
        self.feature_names = observer.names

    @property
    def calls(self) -> int:
        """Number of panels scored, over all episodes."""
        return self.budget.calls

    @property
    def reward(self) -> BatchReward:
        """The reward of the first instance. Direct calls are not counted."""
        return self.instances[0].reward

    def get_problem(self, episode: Episode | None) -> Problem:
        """Return the problem of `episode`, or the first problem if it is None."""
        return (episode or self.instances[0]).problem

    def create_action_space(self) -> spaces.Space:
        return spaces.MultiBinary(self.n_agents)

    def create_state_space(self) -> spaces.Box:
        return spaces.Box(0, 1, (self.n_agents * len(self.feature_names),), np.float32)

    def start_episode(self, rng: np.random.Generator, options: Info | None = None) -> Episode:
        """Draw an instance and a cell sample. `options` may set the `instance` and the start `panel`."""
        options = options or {}
        check_names(options, RESET_OPTIONS, "reset option")
        index, count = options.get("instance"), len(self.instances)
        if index is None:
            index = rng.integers(count) if count > 1 else 0
        elif not isinstance(index, int | np.integer) or not 0 <= index < count:
            raise InputError(f"reset option instance must be an integer from 0 to {count - 1}, not {index!r}")
        instance = self.instances[index]
        if options.get("panel") is None:
            panel = np.full(instance.problem.n_candidates, not self.task.is_assay)
        else:
            panel = self._convert_to_mask(instance.problem, options["panel"])
        return Episode(instance, rng, instance.get_sample(int(rng.integers(2**31))), panel)

    def require_started(self, episode: Episode | None) -> Episode:
        if episode is None:
            raise InputError("no episode has started: call reset() first")
        return episode

    def require_running(self, episode: Episode | None) -> Episode:
        episode = self.require_started(episode)
        if any(self.get_done_flags(episode)):
            raise InputError("the episode has ended: call reset() before the next step()")
        return episode

    def step(self, episodes: Sequence[Episode], actions: Sequence[Any]) -> list[tuple[float, Info]]:
        """Apply one action to each episode, score all panels as a batch, and return each reward and info."""
        panels = list(map(self._compute_next_panel, episodes, actions, strict=True))
        scored_panels = list(map(self._list_scored_panels, episodes, panels, strict=True))
        scores = self._score_panels(episodes, scored_panels)
        transitions = []
        for episode, panel, panel_scores in zip(episodes, panels, scores, strict=True):
            episode.panel = panel
            episode.steps += 1
            reward, info = self._compute_transition(episode, panel_scores)
            episode.episode_return += reward
            transitions.append((reward, info))
            if self.render_mode == "human":
                self.render(episode)
        return transitions

    def get_done_flags(self, episode: Episode) -> tuple[bool, bool]:
        """Return `terminated` and `truncated`."""
        is_done = episode.steps >= self.max_cycles
        return is_done and self.max_cycles == 1, is_done and self.max_cycles > 1

    def observe(self, episode: Episode) -> np.ndarray:
        """Return the features, of shape `(n_agents, len(feature_names))`."""
        return episode.instance.observer.observe(episode.panel, episode.observation_cache)

    def get_info(self, episode: Episode) -> Info:
        """Return the info of a reset. A step has the same keys, with the reward's parts filled in."""
        problem = episode.problem
        info: Info = {"size": int(np.count_nonzero(episode.panel)) + len(problem.log) - problem.n_candidates}
        info |= dict.fromkeys(episode.instance.reward.parts, 0.0)
        if self._reports_instance:
            info["instance"] = episode.instance.index
        if self.difference_rewards:
            info["difference_rewards"] = np.zeros(self.n_agents)
        return info

    def render(self, episode: Episode | None) -> Any:
        """Return text in mode "ansi" and an image in mode "rgb_array". Print the text in mode "human"."""
        if self.render_mode is None:
            return None
        episode = self.require_started(episode)
        names = episode.problem.names(episode.panel)
        title = f"step {episode.steps} of {self._get_episode_length(episode)}, {len(names)} genes"
        if self.render_mode == "rgb_array":
            from .rendering import render_frame  # Imports Matplotlib.

            return render_frame(
                episode.problem, episode.panel, f"{title}, return {episode.episode_return:.3f}"
            )
        text = f"{title}: {' '.join(names)}"
        return text if self.render_mode == "ansi" else print(text)

    def _get_episode_length(self, episode: Episode) -> int:
        return self.max_cycles

    def _convert_to_mask(self, problem: Problem, panel: Any) -> np.ndarray:
        if problem.n_candidates < self.n_agents and np.asarray(panel, object).shape == (self.n_agents,):
            panel = np.asarray(panel)[: problem.n_candidates]
        return problem.to_mask(panel)

    def _compute_next_panel(self, episode: Episode, action: Any) -> np.ndarray:
        return self._enforce_constraints(episode, self._convert_to_mask(episode.problem, action))

    def _enforce_constraints(self, episode: Episode, panel: np.ndarray) -> np.ndarray:
        """Return `panel` if it is feasible, and otherwise trim or pad it at random."""
        constraints = episode.instance.constraints
        if constraints.allows(panel):
            return panel
        return constraints.choose(panel + episode.rng.random(len(panel)), panel)

    def _list_scored_panels(self, episode: Episode, panel: np.ndarray) -> list[np.ndarray]:
        """Return `panel` and, for difference rewards, `panel` without each of its genes."""
        members = np.flatnonzero(panel) if self.difference_rewards else ()
        return [panel, *(panel & (np.arange(len(panel)) != member) for member in members)]

    def _score_panels(self, episodes: Sequence[Episode], panels: list[list[np.ndarray]]) -> list[list[Score]]:
        """Score each episode's list of panels, with one batch for each distinct reward."""
        if not any(panels):
            return [[] for _ in panels]
        self.budget.charge(sum(map(len, panels)))
        batches: dict[BatchReward, list[Trial]] = defaultdict(list)
        for episode, episode_panels in zip(episodes, panels, strict=True):
            for panel in episode_panels:
                batches[episode.instance.reward].append(Trial(panel, episode.sample))
        with use_one_blas_thread() if len(batches) > 1 else nullcontext():
            results = thread_map(lambda reward: reward(batches[reward]), batches, self.threads)
        for score in (score for batch in results for score in batch):
            if not math.isfinite(score["reward"]):
                raise InputError(f"the reward function must return a finite number, not {score['reward']}")
        scores = dict(zip(batches, map(iter, results), strict=True))
        return [
            [next(scores[episode.instance.reward]) for _ in episode_panels]
            for episode, episode_panels in zip(episodes, panels, strict=True)
        ]

    def _compute_transition(self, episode: Episode, scores: list[Score]) -> tuple[float, Info]:
        info: Info = self.get_info(episode) | scores[0]
        reward = info.pop("reward")
        if self.difference_rewards:
            differences = [reward - score["reward"] for score in scores[1:]]
            info["difference_rewards"][np.flatnonzero(episode.panel)] = differences
        return reward, info


CORE_OPTIONS = set(EnvCore.__init__.__kwdefaults__ or ())


def _list_sources(data: Data, instances: Any) -> list[Data]:
    if instances is None:
        return [data]
    if data is not None:
        raise InputError("pass either data or instances, not both")
    if isinstance(instances, Mapping):
        instances = instances.values()
    is_collection = isinstance(instances, Iterable) and not isinstance(instances, str | PathLike)
    if not is_collection or not (sources := list(instances)):
        raise InputError(f"instances must be a non-empty list of problems or paths, not {instances!r}")
    return sources

"""The native vector environment, which scores the panels of all copies as one batch."""

from numbers import Integral
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from ..errors import InputError
from ..problem.problem import Problem
from .core import RENDER_MODES, EnvCore, Episode, Info
from .tasks import Data, check_count


class GenePanelVectorEnv(VectorEnv):
    """What `gymnasium.make_vec` returns. Copies that are reset with equal seeds share their cell sample.

    Parameters
    ----------
    num_envs
        Number of copies. They share one `budget`.
    autoreset_mode
        A `gymnasium.vector.AutoresetMode`, its name or its value. The default is `NEXT_STEP`, or `SAME_STEP`
        for one-step episodes, where `NEXT_STEP` would spend every second step on a reset.
    data, render_mode, **options
        See `GenePanelEnv`.

    Attributes
    ----------
    episodes
        The current `Episode` of each copy.
    stepped_episodes
        The episodes that the last step advanced, by copy index, including those that it ended.
    """

    metadata = {"render_modes": RENDER_MODES, "render_fps": 4}  # noqa: RUF012
    core_class: type[EnvCore] = EnvCore

    def __init__(
        self,
        num_envs: int = 1,
        data: Data = None,
        render_mode: str | None = None,
        autoreset_mode: AutoresetMode | str | None = None,
        **options: Any,
    ) -> None:
        check_count("num_envs", num_envs)
        mode = None if autoreset_mode is None else _parse_autoreset_mode(autoreset_mode)
        self.game = self.core_class(data, render_mode=render_mode, **options)
        default_mode = AutoresetMode.SAME_STEP if self.game.max_cycles == 1 else AutoresetMode.NEXT_STEP
        self.metadata = self.metadata | {"autoreset_mode": mode or default_mode}
        self.num_envs, self.render_mode = num_envs, render_mode
        self.episodes: list[Episode] = []
        self.stepped_episodes: dict[int, Episode] = {}
        self.generators = [self.np_random, *(np.random.default_rng() for _ in range(num_envs - 1))]
        self.single_action_space = self.game.create_action_space()
        self.single_observation_space = self.game.create_state_space()
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.observation_space = batch_space(self.single_observation_space, num_envs)

    @property
    def problem(self) -> Problem:
        """The problem of the first copy's current episode."""
        return self.game.get_problem(next(iter(self.episodes), None))

    def reset(self, *, seed: Any = None, options: Info | None = None) -> tuple[np.ndarray, Info]:
        """Start new episodes.

        Parameters
        ----------
        seed
            One seed for each copy, or an integer: copy `i` then gets `seed + i`. `np_random` and
            `np_random_seed` are those of the first copy.
        options
            `panel` and `instance` take one value for all copies, or a list with one for each.
            `reset_mask`, of shape `(num_envs,)`, selects the copies to reset.

        Returns
        -------
        tuple
            Observations of shape `(num_envs, n_agents * n_features)`, and the info.
        """
        options = dict(options or {})
        mask = self._require_one_per_copy(
            options.pop("reset_mask", [True] * self.num_envs), "reset_mask values"
        )
        if not all(mask):
            self._require_started()
        if isinstance(seed, Integral):
            seed = range(int(seed), int(seed) + self.num_envs)
        seeds = self._require_one_per_copy([None] * self.num_envs if seed is None else seed, "seeds")
        copy_options = self._split_options(options)
        episodes: dict[int, Episode] = dict(enumerate(self.episodes))
        info: Info = {}
        for index in np.flatnonzero(mask).tolist():
            if seeds[index] is not None:
                self.generators[index] = np.random.default_rng(seeds[index])
                if index == 0:
                    self._np_random, self._np_random_seed = self.generators[0], int(seeds[0])
            episodes[index] = self.game.start_episode(self.generators[index], copy_options[index])
            self._add_info(info, self.game.get_info(episodes[index]), index)
        self.episodes, self.stepped_episodes = list(episodes.values()), {}
        return self._observe_all(), info

    def step(self, actions: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, Info]:
        """Step every copy, and reset those that `autoreset_mode` specifies.

        Parameters
        ----------
        actions
            One action for each copy.

        Returns
        -------
        tuple
            The observations, rewards, terminations, truncations and info, with a row for each copy.
        """
        self._require_started()
        game, mode = self.game, self.metadata["autoreset_mode"]
        running = {
            index: game.require_running(episode)
            for index, episode in enumerate(self.episodes)
            if mode != AutoresetMode.NEXT_STEP or not any(game.get_done_flags(episode))
        }
        actions = self._require_one_per_copy(actions, "actions") if running else []
        results = game.step(list(running.values()), [actions[index] for index in running])
        transitions, self.stepped_episodes = dict(zip(running, results, strict=True)), running
        rewards, (terminated, truncated) = np.zeros(self.num_envs), np.zeros((2, self.num_envs), bool)
        info: Info = {}
        for index, episode in enumerate(self.episodes):
            if index in transitions:
                rewards[index], step_info = transitions[index]
                terminated[index], truncated[index] = game.get_done_flags(episode)
                if mode != AutoresetMode.SAME_STEP or not (terminated[index] or truncated[index]):
                    self._add_info(info, step_info, index)
                    continue
                self._add_info(
                    info, {"final_obs": game.observe(episode).ravel(), "final_info": step_info}, index
                )
            self.episodes[index] = game.start_episode(self.generators[index])
            self._add_info(info, game.get_info(self.episodes[index]), index)
        return self._observe_all(), rewards, terminated, truncated, info

    def render(self) -> Any:
        return tuple(map(self.game.render, self.episodes))

    def _require_started(self) -> None:
        self.game.require_started(next(iter(self.episodes), None))

    def _require_one_per_copy(self, values: Any, description: str) -> list:
        items = list(values) if np.iterable(values) else []
        if len(items) != self.num_envs:
            raise InputError(
                f"{self.num_envs} environments need {self.num_envs} {description}, not {len(items)}"
            )
        return items

    def _split_options(self, options: Info) -> list[Info]:
        """Return the reset options of each copy."""
        copy_options = [options.copy() for _ in range(self.num_envs)]
        for name, value in options.items():
            if _is_sequence(value) and (
                name == "instance" or (name == "panel" and any(map(_is_sequence, value)))
            ):
                for index, item in enumerate(self._require_one_per_copy(value, f"{name}s")):
                    copy_options[index][name] = item
        return copy_options

    def _observe_all(self) -> np.ndarray:
        return np.array([self.game.observe(episode).ravel() for episode in self.episodes])


def _is_sequence(value: Any) -> bool:
    return not isinstance(value, str) and np.iterable(value)


def _parse_autoreset_mode(value: AutoresetMode | str) -> AutoresetMode:
    for mode in AutoresetMode:
        if value is mode or str(value).replace("_", "").lower() == mode.value.lower():
            return mode
    raise InputError(f"autoreset_mode takes {', '.join(mode.value for mode in AutoresetMode)}, not {value!r}")

"""The sequential task: each action adds one gene, until the panel has its size."""

from typing import Any, Literal

import numpy as np
from gymnasium import spaces

from ..errors import InputError
from .core import EnvCore, Episode, Info, Score
from .single_agent import GenePanelEnv
from .tasks import Data, check_names
from .vector import GenePanelVectorEnv

RewardMode = Literal["terminal", "incremental"]


class SequentialCore(EnvCore):
    """The dynamics of `SequentialPanelEnv`, whose docstring lists the parameters."""

    def __init__(
        self,
        data: Data = None,
        *,
        task: str = "SequentialPanel-v0",
        reward_mode: RewardMode = "terminal",
        **options: Any,
    ) -> None:
        check_names([reward_mode], ("terminal", "incremental"), "reward_mode")
        for name in ("max_cycles", "difference_rewards"):
            if options.get(name):
                raise InputError(f"the sequential task does not take {name} ({options[name]!r})")
        super().__init__(data, task=task, **options)
        self.reward_mode = reward_mode
        self.max_cycles = max(instance.constraints.selection_count or 0 for instance in self.instances)

    def create_action_space(self) -> spaces.Space:
        return spaces.Discrete(self.n_agents)

    def start_episode(self, rng: np.random.Generator, options: Info | None = None) -> Episode:
        episode = super().start_episode(rng, options)
        constraints = episode.instance.constraints
        if constraints.required_markers.any() or np.isfinite(constraints.remaining_capacity).any():
            episode.completion = constraints.min_expression_panel.copy()
        if _count_remaining(episode, episode.panel) < 1 or not _update_completion(episode):
            raise InputError(
                f"reset option panel ({np.count_nonzero(episode.panel)} candidates) must be extensible to"
                f" {constraints.selection_count} candidates under the constraints, by at least one gene"
            )
        return episode

    def get_action_mask(self, episode: Episode) -> np.ndarray:
        """Return which candidates can be added so that the panel can still be completed."""
        mask, count = np.zeros(self.n_agents, bool), len(episode.panel)
        if _count_remaining(episode, episode.panel):
            mask[:count] = ~episode.panel
            if episode.completion is not None:
                mask[:count] &= _find_slots(episode, episode.completion) >= 0
        return mask

    def get_done_flags(self, episode: Episode) -> tuple[bool, bool]:
        return _count_remaining(episode, episode.panel) == 0, False

    def get_info(self, episode: Episode) -> Info:
        return super().get_info(episode) | {"action_mask": self.get_action_mask(episode).view(np.int8)}

    def _get_episode_length(self, episode: Episode) -> int:
        return episode.steps + _count_remaining(episode, episode.panel)

    def _compute_next_panel(self, episode: Episode, action: Any) -> np.ndarray:
        index = np.asarray(action).item() if np.size(action) == 1 else None
        if not isinstance(index, int | float) or index not in range(self.n_agents):
            raise InputError(f"action must be an integer from 0 to {self.n_agents - 1}, not {action}")
        mask, panel = self.get_action_mask(episode), episode.panel.copy()
        panel[int(index) if mask[int(index)] else episode.rng.choice(np.flatnonzero(mask))] = True
        return panel

    def _list_scored_panels(self, episode: Episode, panel: np.ndarray) -> list[np.ndarray]:
        return [panel] if self.reward_mode == "incremental" or not _count_remaining(episode, panel) else []

    def _compute_transition(self, episode: Episode, scores: list[Score]) -> tuple[float, Info]:
        _update_completion(episode)
        if not scores:
            return 0.0, self.get_info(episode)
        reward, info = super()._compute_transition(episode, scores)
        return reward - episode.episode_return, info


class SequentialPanelEnv(GenePanelEnv):
    """One agent adds one gene in each step. The episode terminates when the panel has its size.

    An action is a candidate's index. A masked action adds a random unmasked candidate instead.

    Parameters
    ----------
    data, render_mode, **options
        See `GenePanelEnv`. `max_cycles` and `difference_rewards` do not apply. The additional option
        `reward_mode` is "terminal" (the panel's reward at the last step, for one reward call) or
        "incremental" (the change in the panel's reward, for one call in each step). The returns are equal.
    """

    core_class = SequentialCore
    game: SequentialCore

    def action_masks(self) -> np.ndarray:
        """Return a boolean array of shape `(n_agents,)` that is True for each valid action."""
        return self.game.get_action_mask(self.game.require_started(self.episode))


class SequentialPanelVectorEnv(GenePanelVectorEnv):
    """The native vector environment of `SequentialPanelEnv`.

    Parameters
    ----------
    num_envs, autoreset_mode
        See `GenePanelVectorEnv`.
    data, render_mode, **options
        See `SequentialPanelEnv`.
    """

    core_class = SequentialCore
    game: SequentialCore

    def action_masks(self) -> np.ndarray:
        """Return a boolean array of shape `(num_envs, n_agents)` that is True for each valid action."""
        self._require_started()
        return np.array([self.game.get_action_mask(episode) for episode in self.episodes])


def _count_remaining(episode: Episode, panel: np.ndarray) -> int:
    return (episode.instance.constraints.selection_count or 0) - int(np.count_nonzero(panel))


def _find_slots(episode: Episode, completion: np.ndarray) -> np.ndarray:
    """Return for each candidate the index in `completion` that it can feasibly take, or -1."""
    constraints = episode.instance.constraints
    marked, required = constraints.marked_population, np.append(constraints.required_markers, 0)
    has_surplus = np.bincount(marked[completion] % len(required), minlength=len(required)) > required
    capacity = constraints.remaining_capacity - constraints.expression[completion].sum(axis=0)
    # Later placeholders are more highly expressed, so only the last one of each population is tried.
    placeholders = {marked[completion[slot]]: slot for slot in np.flatnonzero(~episode.panel[completion])}
    slots = np.full(len(marked), -1)
    for population, slot in placeholders.items():
        fits = (constraints.expression <= capacity + constraints.expression[completion[slot]]).all(axis=1)
        slots[fits & (has_surplus[population] | (marked == population))] = slot
    slots[completion] = np.arange(len(completion))
    return slots


def _update_completion(episode: Episode) -> bool:
    """Swap the panel's new genes into `episode.completion`, and return whether all of them fit."""
    if episode.completion is not None:
        for gene in np.setdiff1d(np.flatnonzero(episode.panel), episode.completion):
            if (slot := _find_slots(episode, episode.completion)[gene]) < 0:
                return False
            episode.completion[slot] = gene
    return True

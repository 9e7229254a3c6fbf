"""The training loop. The paper's method, the default and every ablation are settings of it."""

import hashlib
import json
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from os import PathLike
from typing import Any, Self

import numpy as np
import torch
from scipy import special

from genepanel_env import InputError, Problem, Trial
from genepanel_env.envs import GenePanelVectorEnv
from genepanel_env.problem.reward import Reward, compute_parsimony
from genepanel_env.settings import INITIAL_PANEL_SIZE
from genepanel_env.utils.arrays import use_one_blas_thread
from genepanel_env.utils.files import open_archive, write_archive
from genepanel_env.utils.torch_utils import check_device, use_one_torch_thread

from .actor_critic import ActorCritic, Batch
from .encoder import StateEncoder
from .injection import RolloutBatch, prior_panels, prior_preference, try_panels
from .replay import PrioritisedReplay
from .sampling import compute_logit_offset, sample_panels, select_greedy_mask
from .serialization import flatten_tree, restore_tree
from .settings import Settings

FORMAT_VERSION = 2
"""Version of `Trainer.state_dict` and of the files of `Trainer.save`."""
PROGRESS_ATTRIBUTES = "steps_done", "reward_calls", "best_reward", "best_panel", "state"

MIN_REWARD_SCALE = 1e-4
RewardFunction = Callable[[Trial], float]


class Trainer:
    """Trains the agents on a prepared problem.

    Parameters
    ----------
    problem
        The result of `prepare` or `Problem.load`. It determines the panel size.
    settings
        The reward and agent settings. `size` must be None or the problem's size.
    reward
        A function of a `Trial` that replaces the built-in reward, as in an environment.
    state_dict
        The result of `state_dict()`, to continue from. The priors are then not scored again.

    Attributes
    ----------
    steps_done
        Number of training steps taken.
    reward_calls
        Number of panels scored, including the priors' panels.
    """

    def __init__(
        self,
        problem: Problem,
        settings: Settings | None = None,
        reward: RewardFunction | None = None,
        *,
        state_dict: dict[str, Any] | None = None,
    ) -> None:
        settings, size = settings or Settings(), problem.settings.size
        if settings.size not in (None, size):
            raise InputError(f"--size ({settings.size}) differs from the size of the problem ({size})")
        settings = replace(
            settings, size=size, base_panel=problem.settings.base_panel, add=problem.settings.add
        )
        check_device(settings.device)
        self.problem, self.settings, self.reward = problem, settings, reward
        self.envs = self._make_envs(settings.num_envs)
        n_agents, self.rng = problem.n_candidates, np.random.default_rng(settings.seed)
        self.encoder = StateEncoder(n_agents, settings.encoder_sizes, settings.seed, settings.device)
        self.agents = ActorCritic(n_agents, settings, settings.seed)
        owners = n_agents if settings.critic == "value" else 1  # Other critics share one error.
        self.replay = PrioritisedReplay(settings.buffer_size, owners, settings.priority_exponent)
        self.steps_done, self.reward_calls = 0, 0
        self.best_reward, self.best_panel = -np.inf, np.zeros(n_agents, bool)
        if state_dict is None:
            with use_one_torch_thread():
                self.state = self.encoder.encode(self.envs.reset(seed=0)[0][0])
                self._inject_priors()
        else:
            self.load_state_dict(state_dict)

    @property
    def is_finished(self) -> bool:
        """Whether `train` has no further step to take."""
        return self.steps_done >= self.settings.steps or self._has_converged()

    def train(self) -> Iterator[dict[str, float]]:
        """Take the remaining steps.

        Yields
        ------
        Each step's metrics, keyed by TensorBoard tag.
        """
        while not self.is_finished:
            with use_one_torch_thread(), use_one_blas_thread():
                metrics = self._take_step()
            yield metrics

    def run(self) -> np.ndarray:
        """Take the remaining steps, and return `panel()`."""
        for _ in self.train():
            pass
        return self.panel()

    def panel(self) -> np.ndarray:
        """Return the currently recommended panel, as a mask of shape `(n_candidates,)`."""
        if self.settings.final_panel == "best" and self.best_panel.any():
            return self.best_panel
        logits = self.agents.compute_logits(self.state)
        return self.problem.constraints.choose(logits, select_greedy_mask(logits))

    def get_probabilities(self) -> np.ndarray:
        """Return each candidate's selection probability, of shape `(n_candidates,)`."""
        logits = self.agents.compute_logits(self.state)
        return special.expit(logits - compute_logit_offset(logits, self.problem.constraints.selection_count))

    def save(self, path: str | PathLike) -> None:
        """Write the settings and the training state to an .npz archive, without pickle.

        Parameters
        ----------
        path
            The output file. It holds neither the problem (see `Problem.save`) nor a reward function.
        """
        tree, arrays = flatten_tree(self.state_dict())
        header = {"settings": asdict(self.settings), "custom_reward": self.reward is not None, "tree": tree}
        write_archive(path, header, arrays, format_version=FORMAT_VERSION)

    @classmethod
    def load(
        cls, path: str | PathLike, problem: Problem, reward: RewardFunction | None = None, **changes: Any
    ) -> Self:
        """Restore a trainer from a file of `save`.

        Parameters
        ----------
        path
            The saved file.
        problem
            The problem that it was trained on. Any other raises `InputError`.
        reward
            The reward function, which is required if the saved trainer had one.
        **changes
            New values of `steps`, `threads` or `device`.

        Returns
        -------
        A trainer that, without `changes`, continues exactly as the saved one would.
        """
        with open_archive(path, "a saved trainer", max_format_version=FORMAT_VERSION) as (header, arrays):
            settings, has_custom_reward = Settings(**header["settings"]), header["custom_reward"]
            state_dict = restore_tree(header["tree"], arrays)
        _check_same_problem(state_dict, problem)
        if has_custom_reward and reward is None:
            raise InputError(f"{path} was trained with a custom reward function: pass it as `reward`")
        if fixed_names := sorted(changes.keys() - {"steps", "threads", "device"}):
            raise InputError(f"only steps, threads and device can be changed, not {', '.join(fixed_names)}")
        return cls(problem, replace(settings, **changes), reward, state_dict=state_dict)

    def state_dict(self) -> dict[str, Any]:
        """Return all that the remaining steps depend on, as nested tensors, arrays and JSON values."""
        return {
            "format_version": FORMAT_VERSION,
            "problem": _hash_problem(self.problem),
            **{name: getattr(self, name) for name in PROGRESS_ATTRIBUTES},
            **{name: component.state_dict() for name, component in self._get_components().items()},
            "rng": self.rng.bit_generator.state,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore the training state.

        Parameters
        ----------
        state_dict
            The result of `state_dict()`. That of another problem raises `InputError`.
        """
        state_dict = _migrate_state_dict(state_dict)
        _check_same_problem(state_dict, self.problem)
        for name in PROGRESS_ATTRIBUTES:
            setattr(self, name, state_dict[name])
        for name, component in self._get_components().items():
            component.load_state_dict(state_dict[name])
        self.rng.bit_generator.state = state_dict["rng"]

    def _take_step(self) -> dict[str, float]:
        settings, constraints = self.settings, self.problem.constraints
        logits = self.agents.compute_logits(self.state)
        logit_offset = compute_logit_offset(logits, constraints.selection_count)
        panels = sample_panels(logits, settings.num_envs, constraints, self.rng)
        rollout = self._collect_rollout(self.envs, panels)
        best_index = rollout.rewards.argmax()
        if rollout.rewards[best_index] > self.best_reward:
            self.best_reward, self.best_panel = float(rollout.rewards[best_index]), panels[best_index]
        encoder_loss = self.encoder.fit(rollout.observations[best_index], settings.encoder_epochs)
        self.state = self._store_transition(rollout, np.arange(settings.num_envs))
        self.steps_done += 1

        probabilities = special.expit(logits - logit_offset)
        metrics = {
            "charts/reward": rollout.rewards.mean(),
            **{f"charts/{name}": values.mean() for name, values in rollout.info.items()},
            "charts/entropy": np.mean(special.entr(probabilities) + special.entr(1 - probabilities)),
            "losses/encoder": encoder_loss,
        }
        if self.steps_done > settings.warmup_fraction * settings.steps:
            metrics |= self._update_agents(logit_offset)
        return {tag: float(value) for tag, value in metrics.items()}

    def _inject_priors(self) -> None:
        """Store the priors' panels as the first transitions, and initialize the logits from their rewards."""
        if not self.problem.priors:
            return
        prior_count, num_envs = len(self.problem.priors), self.settings.num_envs
        rollout = self._collect_rollout(self._make_envs(prior_count), prior_panels(self.problem))
        for start in range(0, prior_count, num_envs):
            self._store_transition(rollout, np.arange(start, start + num_envs) % prior_count)
        if self.settings.warm_start:
            initial_size = self.problem.constraints.selection_count or min(
                INITIAL_PANEL_SIZE, self.problem.n_candidates // 2 + 1
            )
            # One gene's effect shrinks with the panel size, so sampling noise would erase a fixed scale.
            scale = self.settings.warm_start * max(initial_size / INITIAL_PANEL_SIZE, 1)
            logits = scale * prior_preference(self.problem, rollout.rewards)
            logits -= compute_logit_offset(logits, initial_size)
            self.agents.actors.set_output(torch.as_tensor(logits))

    def _collect_rollout(self, envs: GenePanelVectorEnv, panels: np.ndarray) -> RolloutBatch:
        self.reward_calls += len(panels)
        return try_panels(envs, panels, int(self.rng.integers(2**31)))

    def _store_transition(self, rollout: RolloutBatch, rows: np.ndarray) -> np.ndarray:
        """Store `rows` of `rollout` as one transition, and return the next state: the best row's code."""
        rewards = rollout.rewards[rows]
        next_state = self.encoder.encode(rollout.observations[rows[rewards.argmax()]])
        transition = {"state": self.state, "panels": rollout.panels[rows], "next_state": next_state}
        scale = rewards.std() + 1e-8
        if self._uses_gains:
            exact_rewards, gains = self._compute_exact_terms(rollout, rows)
            rewards, transition["gains"] = rewards - exact_rewards, gains / max(scale, MIN_REWARD_SCALE)
        if len(rows) > 1:  # The rows share one cell sample, so centering removes its sampling noise.
            rewards = (rewards - rewards.mean()) / scale
        self.replay.add(rewards=rewards, **transition)
        return next_state

    def _compute_exact_terms(self, rollout: RolloutBatch, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The closed-form part of each row's reward, and each gene's effect on it in the best row's panel.

        It is a control variate: its exact effects replace those that the critics would estimate.
        """
        settings, panel = self.settings.reward, rollout.panels[rows[rollout.rewards[rows].argmax()]]
        reward, count = Reward(self.problem, settings), int(panel.sum())
        weight = reward.weights["coverage"]
        gains = weight * reward.compute_gains(panel)
        if self.problem.constraints.selection_count:
            gains = settings.alpha * (gains - np.sort(gains)[-count])  # A gene replaces the weakest one.
        else:
            before, after = (compute_parsimony(count + change, len(panel), settings) for change in (0, 1))
            gains = settings.alpha * gains + (1 - settings.alpha) * (after - before)
        coverage, parsimony = (rollout.info[name][rows] for name in ("coverage", "parsimony"))
        return settings.alpha * weight * coverage + (1 - settings.alpha) * parsimony, gains

    @property
    def _uses_gains(self) -> bool:
        settings = self.settings
        has_coverage = self.reward is None and bool(settings.reward.coverage_weight)
        return settings.exact_gains and settings.critic == "least_squares" and has_coverage

    def _has_converged(self) -> bool:
        """Whether two sampled panels would differ in under `convergence_tolerance` of their genes."""
        if not (self.steps_done and self.settings.convergence_tolerance):
            return False
        probabilities = self.get_probabilities()
        return bool(
            probabilities @ (1 - probabilities) < self.settings.convergence_tolerance * probabilities.sum()
        )

    def _update_agents(self, logit_offset: float) -> dict[str, float]:
        settings, replay = self.settings, self.replay
        beta = 0.4 + 0.6 * self.steps_done / settings.steps
        indices, weights = replay.sample(settings.batch_size, self.rng, beta)
        arrays = (
            replay["state"][indices],
            replay["panels"][indices, :, np.arange(self.problem.n_candidates)[:, None]],
            replay["rewards"][indices],
            replay["next_state"][indices],
            weights,
            *([replay["gains"][indices[0]].T[:, :, None]] if self._uses_gains else []),
        )
        batch = Batch(
            *(torch.as_tensor(array, dtype=torch.float32, device=settings.device) for array in arrays)
        )
        errors, losses = self.agents.update(batch, logit_offset)
        replay.reprioritise(indices, errors)
        priorities = replay.priorities[:, : len(replay)]
        return {
            **{f"losses/{name}": loss for name, loss in losses.items()},
            "replay/mean_priority": priorities.mean(),
            "replay/max_priority": priorities.max(),
        }

    def _make_envs(self, num_envs: int) -> GenePanelVectorEnv:
        settings = self.settings
        options: dict[str, Any] = asdict(settings.reward) | {
            "threads": settings.threads,
            "device": settings.device,
        }
        return GenePanelVectorEnv(num_envs, self.problem, max_cycles=1, reward=self.reward, **options)

    def _get_components(self) -> dict[str, Any]:
        return {
            "encoder": self.encoder,
            "encoder_optimizer": self.encoder.optimizer,
            "agents": self.agents,
            "agents_optimizer": self.agents.optimizer,
            "replay": self.replay,
        }


def _hash_problem(problem: Problem) -> dict[str, str]:
    """Checksums of the parts of a problem that a training state depends on, by description."""
    parts = {
        "genes": json.dumps([problem.n_candidates, problem.genes["name"].tolist()]).encode(),
        "panel size": str(problem.settings.order_size).encode(),
        "cells": problem.depth.astype("<f8").tobytes(),
        "reference labels": problem.references.astype("<i8").tobytes(),
    }
    return {name: hashlib.sha256(content).hexdigest() for name, content in parts.items()}


def _check_same_problem(state_dict: dict[str, Any], problem: Problem) -> None:
    checksums = _hash_problem(problem)
    if changed := [name for name, checksum in state_dict["problem"].items() if checksums[name] != checksum]:
        raise InputError(f"the training state belongs to another problem (different {', '.join(changed)})")


def _migrate_state_dict(state_dict: dict[str, Any]) -> dict[str, Any]:
    """Convert format 1, which has no version and no checksums of its problem."""
    if "format_version" in state_dict:
        return state_dict
    return state_dict | {
        "problem": {},
        "encoder_optimizer": state_dict["encoder_optimiser"],
        "agents_optimizer": state_dict["agents_optimiser"],
        "replay": state_dict["replay"] | {"insert_count": state_dict["replay"]["added"]},
    }

"""Sections on the reward and the environments."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count
from pathlib import Path
from unittest import mock

import gymnasium
import numpy as np
import pettingzoo

from genepanel_env import Problem, Trial, cluster, prepare
from genepanel_env.data.registry import load_dataset
from genepanel_env.envs import generate_problem
from genepanel_env.problem.reward import Reward
from genepanel_env.problem.sample import CellSample
from genepanel_env.settings.reward import get_assay_reward_settings

from .measure import Row, format_number, format_ratio, time_interleaved

PANELS_PER_STEP = 16
SWAPPED_FRACTION = 0.15  # Of a panel's genes, relative to the others of its step.
STEP_SECONDS = 2
PROBLEM_SIZES = (
    {"cell_count": 1000, "candidate_count": 200, "size": 20},
    {"cell_count": 10_000, "candidate_count": 2000, "size": 200},
)


def measure_reward(data_directory: Path | None) -> Iterator[Row]:
    problem = prepare(load_dataset("pbmc3k", data_directory), size=500)
    for size in (50, 100, 300, 500):
        reward = Reward(problem, get_assay_reward_settings(size), threads=1)
        score_step = partial(score_new_sample, reward, sample_step_panels(problem, size), count())
        features = [trial.features for trial in score_step()]
        rewards, clusterings = (
            time_interleaved(score_step, partial(_cluster_each, features), seconds=3) / PANELS_PER_STEP
        )
        yield {
            "cells": f"{len(features[0]):,}",
            "genes": size,
            "reward, ms": format_number(rewards),
            "its clustering, ms": format_number(clusterings),
            "ratio": format_ratio(rewards / clusterings),
        }


def sample_step_panels(problem: Problem, size: int) -> np.ndarray:
    """Return the masks of one step's panels: the first `size` candidates, with some swapped at random."""
    rng, swap_count = np.random.default_rng(0), round(SWAPPED_FRACTION * size)
    panels = np.tile(np.arange(problem.n_candidates) < size, (PANELS_PER_STEP, 1))
    for panel in panels:
        panel[rng.choice(size, swap_count, replace=False)] = False
        panel[size + rng.choice(problem.n_candidates - size, swap_count, replace=False)] = True
    return panels


def score_new_sample(reward: Reward, panels: np.ndarray, seeds: Iterator[int]) -> list[Trial]:
    """Score `panels` as a training step does, including the simulation of the assay."""
    sample = CellSample(reward.problem, reward.settings, next(seeds))
    trials = [Trial(panel, sample) for panel in panels]
    reward(trials)
    return trials


def _cluster_each(panels: list[np.ndarray]) -> None:
    for scaled in panels:
        cluster(scaled)


def measure_step(data_directory: Path | None) -> Iterator[Row]:
    for sizes in PROBLEM_SIZES:
        problem = generate_problem(**sizes)
        options = {"data": problem, "threads": 1}
        mask = (np.arange(problem.n_candidates) < sizes["size"]).astype(np.int8)
        cases = {
            task: (gymnasium.make(f"genepanel/{task}", **options), mask)
            for task in ("GenePanel-v0", "Planted-v0", "AssayPanel-v0")
        }
        env = pettingzoo.make("parallel", "genepanel/AssayPanel-v0", **options)
        cases["AssayPanel-v0, PettingZoo"] = env, dict(zip(env.possible_agents, mask.tolist(), strict=True))
        episodes = {name: partial(_run_steps, env, [action]) for name, (env, action) in cases.items()}
        for mode in ("incremental", "terminal"):
            env = gymnasium.make("genepanel/SequentialPanel-v0", reward_mode=mode, **options)
            episodes[f"SequentialPanel-v0, {mode}"] = partial(_run_steps, env, range(sizes["size"]))
        for name, run_episode in episodes.items():
            row = {"id": name, "cells": f"{sizes['cell_count']:,}", "candidates": f"{problem.n_candidates:,}"}
            yield row | _split_step_time(run_episode)


def _run_steps(env: gymnasium.Env | pettingzoo.ParallelEnv, actions: list | range) -> float:
    """Reset, and return the CPU seconds of the steps."""
    env.reset()
    start = time.process_time()
    for action in actions:
        env.step(action)
    return time.process_time() - start


def _split_step_time(run_episode: Callable[[], float]) -> Row:
    """Return the time of the steps for each reward call, beside the time spent inside that call."""
    compute_rewards, reward_seconds, step_seconds = Reward.__call__, [], 0.0

    def time_rewards(reward: Reward, trials: list[Trial]) -> list[dict[str, float]]:
        start = time.process_time()
        scores = compute_rewards(reward, trials)
        reward_seconds.append(time.process_time() - start)
        return scores

    run_episode()
    with mock.patch.object(Reward, "__call__", time_rewards):
        while step_seconds < STEP_SECONDS:
            step_seconds += run_episode()
    return {
        "steps, ms": format_number(1000 * step_seconds / len(reward_seconds)),
        "reward, ms": format_number(1000 * np.mean(reward_seconds)),
        "overhead": f"{step_seconds / sum(reward_seconds) - 1:.0%}",
    }

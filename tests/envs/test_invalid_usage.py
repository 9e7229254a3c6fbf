"""Invalid usage raises an InputError with a one-line message that names the cause."""

from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest

import genepanel_env
from genepanel_env import InputError, parallel_env
from genepanel_env.envs import GenePanelEnv, GenePanelVectorEnv

AGENT_COUNT = 18


@contextmanager
def assert_raises_input_error(expected_message):
    with pytest.raises(InputError, match=expected_message) as error:
        yield
    assert "\n" not in str(error.value)


@pytest.mark.parametrize(
    ("action", "expected_message"),
    [
        (np.ones(AGENT_COUNT + 1), r"each of 18 candidates, not shape \(19,\)"),
        (np.ones((1, AGENT_COUNT)), r"not shape \(1, 18\)"),
        (1, "not type int"),
        (None, "not type NoneType"),
        ({"gene_0": 1}, "not type dict"),
        ([[1], [0, 1]], "a zero or one for each of 18 candidates"),
        (np.full(AGENT_COUNT, 0.5), "zeros and ones, not 0.5"),
        (np.full(AGENT_COUNT, -1), "not -1"),
        (np.full(AGENT_COUNT, np.nan), "not nan"),
        ([None] * AGENT_COUNT, "not None"),
        (["Gene1", "CD3E"], "not among the candidates: CD3E"),
    ],
)
def test_invalid_action_raises_and_changes_nothing(problem, action, expected_message):
    env = GenePanelEnv(problem)
    env.reset(seed=0)
    with assert_raises_input_error(expected_message):
        env.step(action)
    assert (env.episode.steps, env.game.calls, env.episode.panel.all()) == (0, 0, True)


@pytest.mark.parametrize("dtype", [bool, np.int8, np.int64, np.float32])
def test_zeros_and_ones_of_any_type_are_one_action(problem, actions, dtype):
    env = GenePanelEnv(problem)
    env.reset(seed=0)
    env.step(actions[0, 0].astype(dtype))
    np.testing.assert_array_equal(env.episode.panel, actions[0, 0])


def test_every_agent_must_act(problem):
    env = parallel_env(problem)
    env.reset()
    complete = dict.fromkeys(env.agents, 1)
    for actions in ({"gene_0": 1}, complete | {"gene_99": 1}, [1] * AGENT_COUNT):
        with assert_raises_input_error("a key for each agent, gene_0 to gene_17"):
            env.step(actions)
    with assert_raises_input_error("not 2"):
        env.step(complete | {"gene_3": 2})


def test_aec_env_rejects_step_before_reset_and_invalid_action(problem):
    env = genepanel_env.env(problem)
    with pytest.raises((AssertionError, AttributeError), match="reset"):
        env.step(1)
    env.reset()
    with pytest.raises(AssertionError, match="not in action space"):
        env.step(2)


def test_every_copy_needs_an_action_and_a_seed(problem):
    envs = GenePanelVectorEnv(2, problem)
    with assert_raises_input_error("2 environments need 2 seeds"):
        envs.reset(seed=[1])
    with assert_raises_input_error("no episode has started"):
        envs.reset(options={"reset_mask": np.array([True, False])})
    with assert_raises_input_error("2 environments need 2 panels"):
        envs.reset(options={"panel": np.ones((3, AGENT_COUNT))})
    envs.reset()
    for actions in (np.ones(AGENT_COUNT), np.ones((3, AGENT_COUNT)), None):
        with assert_raises_input_error("2 environments need 2 actions"):
            envs.step(actions)
    with assert_raises_input_error(r"not shape \(1,\)"):
        envs.step([np.ones(AGENT_COUNT), [1]])


def test_a_step_needs_a_running_episode(problem):
    single, parallel = GenePanelEnv(problem, max_cycles=1), parallel_env(problem, max_cycles=1)
    for env in (single, parallel, GenePanelVectorEnv(1, problem)):
        with assert_raises_input_error(r"no episode has started: call reset\(\)"):
            env.step(None)
    with assert_raises_input_error("no episode has started"):
        parallel.state()
    for env, action in (
        (single, np.ones(AGENT_COUNT)),
        (parallel, dict.fromkeys(parallel.possible_agents, 1)),
    ):
        env.reset()
        env.step(action)
        with assert_raises_input_error("the episode has ended"):
            env.step(action)


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"max_cycles": 0}, "max_cycles must be an integer"),
        ({"budget": 1.5}, "budget must be an integer"),
        ({"num_envs": 0}, "num_envs must be"),
        ({"autoreset_mode": "later"}, "autoreset_mode takes NextStep, SameStep, Disabled, not .later"),
        ({"render_mode": "video"}, "unknown render_mode video: expected one of ansi, human, rgb_array"),
        ({"max_cycle": 1}, "did you mean max_cycles"),
        ({"max_candidates": 5}, r"max_candidates \(5\) is below a problem's 18 candidates"),
        ({"instances": ["a.npz"]}, "either data or instances"),
        ({"data": None, "instances": []}, "instances must be a non-empty list"),
        ({"data": None, "instances": "a.npz"}, "instances must be a non-empty list"),
        ({"reward": "nmi"}, "reward must be a function"),
        ({"alpah": 1}, "unknown option alpah: did you mean alpha"),
        ({"alpha": None}, "alpha cannot be None"),
        ({"alpha": 2}, "alpha must be from 0 to 1"),
        ({"include": ["Gene1"]}, "a prepared problem cannot take include"),
        ({"size": 500}, "exceeds the prepared problem"),
        ({"data": "missing.npz"}, "missing.npz"),
    ],
)
def test_invalid_option_raises(problem, options, expected_message):
    with assert_raises_input_error(expected_message):
        GenePanelVectorEnv(**{"data": problem} | options)


@pytest.mark.parametrize(
    "make_env", [GenePanelEnv, parallel_env, genepanel_env.env, partial(GenePanelVectorEnv, 2)]
)
def test_invalid_reset_option_raises(problem, make_env):
    env = make_env(problem)
    with assert_raises_input_error("unknown reset option pannel: did you mean panel"):
        env.reset(options={"pannel": ["Gene1"]})
    with assert_raises_input_error("instance must be an integer from 0 to 0, not 1"):
        env.reset(options={"instance": 1})


def test_a_reward_must_be_finite(problem):
    env = GenePanelEnv(problem, reward=lambda trial: np.nan)
    env.reset()
    with assert_raises_input_error("finite number, not nan"):
        env.step(np.ones(AGENT_COUNT))

"""`AssayPanel-v0` and the extended observation."""

from pathlib import Path

import gymnasium
import numpy as np
import pettingzoo
import pytest
from scipy import stats

import genepanel_env
from genepanel_agents import Settings, Trainer, try_panels
from genepanel_env.envs import EXTENDED_FEATURES, FEATURES
from genepanel_env.settings.migration import VERSION_1_PROBLEM_OPTIONS

ID = "genepanel/AssayPanel-v0"


def split_features(observation):
    return dict(zip(EXTENDED_FEATURES, observation.reshape(-1, len(EXTENDED_FEATURES)).T, strict=True))


@pytest.mark.parametrize("size", [None, 5])
def test_reward_equals_the_trainers_default_in_every_interface(prepare, size):
    problem = prepare(size=size)
    panel = np.arange(problem.n_candidates) % 4 == 0
    trainer = Trainer(problem, Settings(num_envs=2))
    expected = try_panels(trainer.envs, np.array([panel, panel]), seed=3).rewards[0]

    single, vector = gymnasium.make(ID, data=problem), gymnasium.make_vec(ID, 1, data=problem)
    parallel, aec = (pettingzoo.make(interface, ID, data=problem) for interface in ("parallel", "aec"))
    for env in (single, vector, parallel, aec):
        env.reset(seed=3)
    for action in panel:
        aec.step(int(action))
    assert single.step(panel)[1:3] == (expected, True)
    assert vector.step([panel])[1][0] == aec.last()[1] == expected
    assert parallel.step(dict(zip(parallel.agents, panel, strict=True)))[1]["gene_0"] == expected


def test_only_released_ids_prepare_with_version_1_options(counts):
    options = {"data": counts, "labels": "type", "prefilter_methods": (), "prior_methods": ()}
    released, new = (gymnasium.make(id, **options).unwrapped.problem for id in ("genepanel/GenePanel-v0", ID))
    assert new.settings == genepanel_env.prepare(**options).settings
    assert released.settings == genepanel_env.prepare(**VERSION_1_PROBLEM_OPTIONS | options).settings


@pytest.mark.parametrize("size", [None, 5])
def test_coverage_weight_none_selects_the_trainers_weight(prepare, size):
    problem = prepare(size=size)
    env = gymnasium.make("genepanel/GenePanel-v0", data=problem, coverage_weight=None, alpha=1)
    env.reset(seed=0)
    _, reward, _, _, info = env.step(np.arange(problem.n_candidates) < 5)
    assert info["coverage"] > 0
    assert reward == pytest.approx(
        info["nmi"] + Settings(size=size).reward.coverage_weight * info["coverage"]
    )


def test_documented_defaults_equal_those_of_each_id(generated):
    page = (Path(__file__).parents[2] / "docs" / "environment.md").read_text("utf-8")
    table = page[page.index("| Id in") :].split("\n\n")[0].replace("`", "")
    rows = {name: cells for name, *cells in (line[2:-2].split(" | ") for line in table.splitlines())}
    for column, task in enumerate(rows["Id in genepanel/"]):
        settings = gymnasium.make(f"genepanel/{task}", data=generated).unwrapped.game.instances[0].settings
        assert rows["assay_model"][column] == str(settings.assay_model)
        assert rows["subsample, max_subsample"][column] == f"{settings.subsample:g}, {settings.max_subsample}"
        for name in ("alpha", "coverage_weight", "discriminant_weight"):
            assert float(rows[name][column].split()[0].rstrip(",")) == getattr(settings, name), (task, name)


def test_static_features_equal_independent_calculations(generated):
    observation = gymnasium.make(ID, data=generated).reset(seed=0)[0]
    features, labels = split_features(observation), generated.labels
    type_count = labels.max() + 1
    f_values = stats.f_oneway(*(generated.log[:, labels == label] for label in range(type_count)), axis=1)[0]
    between = f_values * (type_count - 1)
    tau = (1 - generated.expression / generated.expression.max(axis=1, keepdims=True)).sum(axis=1)
    assert features["explained variance"] == pytest.approx(
        between / (between + len(labels) - type_count), abs=1e-4
    )
    assert features["specificity"] == pytest.approx(tau / (type_count - 1), abs=1e-5)
    assert features["forward rank"][generated.priors["forward"]] == pytest.approx([1, 0.8, 0.6, 0.4, 0.2])
    assert np.count_nonzero(features["marker rank"]) == 5
    assert features["mean prior rank"] == pytest.approx(
        (features["forward rank"] + features["marker rank"]) / 2
    )
    basic = gymnasium.make("genepanel/GenePanel-v0", data=generated).reset(options={"panel": np.zeros(40)})[0]
    np.testing.assert_array_equal(observation.reshape(40, -1)[:, : len(FEATURES)].ravel(), basic)


def test_panel_features_equal_correlations_and_coverage_differences(prepare):
    problem = prepare(include=["Gene1"])
    count, env = problem.n_candidates, gymnasium.make(ID, data=problem, max_cycles=100)
    env.reset(seed=0)
    panel = np.arange(count) % 4 == 0
    observation, _, _, _, info = env.step(panel)
    features = split_features(observation)
    assert env.unwrapped.game.calls == 1

    correlations = np.abs(np.corrcoef(problem.log[:, problem.search_cells])) - np.eye(count + 1)
    assert features["redundancy"] == pytest.approx(correlations[[*panel, True], :count].max(axis=0), abs=1e-4)
    gains = np.abs(
        [env.step(panel ^ flip)[4]["coverage"] - info["coverage"] for flip in np.eye(count, dtype=bool)]
    )
    assert features["gain"] == pytest.approx(gains, abs=1e-4)
    for side in (panel, ~panel):
        assert features["relative gain"][side] == pytest.approx(gains[side] / gains[side].max(), abs=1e-2)

import importlib
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from genepanel_env import InputError, evaluate_algorithm, summarize_results
from genepanel_env.envs import select_forward


@pytest.fixture
def suite(generated):
    return {"small": generated}


def improve_at_half_budget(run):
    """Spend the budget in three environments, and recommend forward selection after half of it."""
    single, vector, parallel = run.make(), run.make_vec(num_envs=2), run.make_parallel()
    while True:
        if run.budget.calls >= run.budget.limit / 2:
            yield select_forward(run)
        for env in (single, vector, parallel):
            env.reset(seed=run.seed)
        single.step(single.action_space.sample())
        vector.step(vector.action_space.sample())
        parallel.step(dict.fromkeys(parallel.agents, 0))


def test_budget_is_shared_and_checkpoints_use_only_earlier_recommendations(suite):
    [result] = evaluate_algorithm(improve_at_half_budget, suite, budget=16, seeds=1).itertuples()
    assert result.calls == 16
    assert result.score_curve == [0, 0, 0, 1, 1, 1, 1, 1]


def test_panel_that_a_generator_returns_is_scored(suite):
    def return_after_yield(run):
        yield run.problem.constraints.choose(run.rng.random(run.problem.n_candidates))
        return select_forward(run)

    assert evaluate_algorithm(return_after_yield, suite, seeds=1)["score"].tolist() == [1]


def test_list_of_problems_raises(generated):
    with pytest.raises(InputError, match="dict of problems, not a list"):
        evaluate_algorithm(select_forward, [generated])


def test_random_panels_score_about_0(suite):
    def select_at_random(run):
        return run.problem.constraints.choose(run.rng.random(run.problem.n_candidates))

    assert abs(evaluate_algorithm(select_at_random, suite, seeds=24)["score"].mean()) < 0.2


def test_interrupted_evaluation_resumes_and_changed_inputs_run_again(suite, tmp_path):
    seeds_run = []

    def select_first(run, offset):
        seeds_run.append(run.seed)
        if len(seeds_run) == 2:
            raise KeyboardInterrupt
        return np.roll(np.arange(40) < 5, offset + run.seed)

    options = {"suite": suite, "seeds": 3, "output_directory": tmp_path, "parameters": {"offset": 0}}
    with pytest.raises(KeyboardInterrupt):
        evaluate_algorithm(select_first, **options)
    results = evaluate_algorithm(select_first, **options)
    pd.testing.assert_frame_equal(evaluate_algorithm(select_first, **options), results)
    assert seeds_run == [0, 1, 1, 2]
    for change in ({"parameters": {"offset": 1}}, {"budget": 9}, {"start": "cold"}):
        evaluate_algorithm(select_first, **options | change | {"seeds": [2]})
    assert seeds_run[4:] == [2, 2, 2]


def test_cold_start_hides_the_priors(suite):
    def check_priors(run):
        assert not run.problem.priors
        assert set(run.problem.genes["origin"]) == {""}
        return select_forward(run)

    assert evaluate_algorithm(check_priors, suite, seeds=1, start="cold")["score"].item() == 1


@pytest.mark.parametrize(
    ("algorithm", "options", "expected_message"),
    [
        (lambda run: np.ones(40), {}, "recommended 40 genes for small, which breaks size=5"),
        (lambda run: run.budget.charge(999), {}, "recommended no panel within the budget"),
        (lambda run: run.make(alpha=1), {}, "unknown benchmark option alpha"),
        (lambda run: run.make("genepanel/GenePanel-v0"), {}, "unknown benchmark env_id"),
        (select_forward, {"name": "../up"}, "pass name=, of letters"),
        (lambda run: None, {}, "recommended no panel"),
        (select_forward, {"budget": None}, "budget must be an integer"),
        (select_forward, {"parameters": {"rate": object()}}, "parameters must be a dict of JSON types"),
    ],
)
def test_invalid_usage_raises(suite, algorithm, options, expected_message):
    with pytest.raises(InputError, match=expected_message):
        evaluate_algorithm(algorithm, suite, **{"name": "mine"} | options)


def test_summary_equals_scipys_stratified_bootstrap():
    scores = np.random.default_rng(0).normal(np.arange(4)[:, None], 0.5, (4, 6))
    results = pd.DataFrame(
        {"algorithm": "a", "instance": instance, "seed": seed, "score": score}
        for (instance, seed), score in np.ndenumerate(scores)
    )

    def compute_iqm(*strata, axis):
        return np.sort(np.concatenate(strata, axis), axis)[..., 6:18].mean(axis)

    expected = stats.bootstrap(scores, compute_iqm, method="percentile", rng=1).confidence_interval
    iqm, lower, upper, run_count = summarize_results(results).loc["a"]
    assert (iqm, run_count) == pytest.approx((compute_iqm(*scores, axis=0), 24))
    assert (lower, upper) == pytest.approx(expected, abs=0.02)
    assert np.isnan(summarize_results(results[results["seed"] == 0])["lower"].item())
    with pytest.raises(InputError, match="repeat an instance and seed"):
        summarize_results(pd.concat([results, results]))


@pytest.fixture
def leaderboard(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    return importlib.import_module("benchmarks.leaderboard.__main__")


def test_every_row_recommends_valid_panels_within_its_budget(leaderboard, suite):
    for name, (algorithm, grid) in leaderboard.ALGORITHMS.items():
        parameters = {parameter: values[0] for parameter, values in grid.items()}
        if name in leaderboard.POLICY_ROWS:
            algorithm = partial(algorithm, policies=[leaderboard.SharedPolicy()])
        [result] = evaluate_algorithm(
            algorithm, suite, name=name, parameters=parameters, budget=36, seeds=1
        ).itertuples()
        is_search = name not in ("forward_selection", "shared_policy")
        assert (18 < result.calls <= 36) if is_search else (result.calls == 0), name
        assert result.score > 0.3, name


def test_script_writes_its_page(leaderboard, suite, monkeypatch, tmp_path):
    monkeypatch.setattr(leaderboard, "load_suite", lambda *_, **__: suite)
    page = tmp_path / "page.md"
    page.write_text("<!-- tables -->\n<!-- end -->")
    options = {"suites": ("generated-v0",), "starts": ("cold",), "budget": 16, "seeds": 2, "page": page}
    leaderboard.main(
        leaderboard.Options(("forward_selection", "cross_entropy"), output_directory=tmp_path, **options)
    )
    assert "1.000 [1.000, 1.000]" in page.read_text()
    assert len(pd.read_csv(page.with_suffix(".csv"))) == 4

"""The reward's parts, each against a calculation from the input. tests/envs has the plain formula."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.metrics import normalized_mutual_info_score

from genepanel_env import InputError, RewardSettings, Trial, cluster
from genepanel_env.problem.assay import thin_counts
from genepanel_env.problem.coverage import Coverage, Regression
from genepanel_env.problem.discriminant import compute_discriminant
from genepanel_env.problem.reward import CellSample, Reward, compute_parsimony


@pytest.fixture
def panels(problem):
    return np.random.default_rng(0).random((4, problem.n_candidates)) < np.c_[[0.1, 0.2, 0.3, 0.6]]


def make_trial(problem, panel, seed=0, **options):
    return Trial(panel, CellSample(problem, RewardSettings(**options), seed))


def score_trial(trial):
    return Reward(trial.problem, trial.sample.settings)([trial])[0]


def get_input_counts(data, trial):
    """The trial's cells x genes counts, and those cells' totals over all genes."""
    counts = data.to_df().iloc[trial.problem.rows[trial.sample.cells]].astype(float)
    return counts[trial.problem.names(trial.panel)].to_numpy(), counts.to_numpy().sum(axis=1, keepdims=True)


def to_z_scores(values):
    return np.clip(stats.zscore(values), -10, 10)


def test_reading_a_averages_the_levels_of_the_reference(problem, panels):
    levels = np.array([problem.labels, problem.labels // 2])
    for seed, panel in enumerate(panels):
        trial = make_trial(replace(problem, references=levels), panel, seed)
        clusters = cluster(trial.scaled, seed)
        each = [normalized_mutual_info_score(level[trial.sample.cells], clusters) for level in levels]
        assert each[0] != each[1]
        assert score_trial(trial)["nmi"] == pytest.approx(np.mean(each))


def test_reading_b_compares_the_clusters_with_each_binned_gene(data, problem, panels):
    for panel in panels:
        trial = make_trial(problem, panel, reading="B")
        counts, depth = get_input_counts(data, trial)
        each = []
        for values in np.log1p(1e4 * counts / depth).T:
            cuts = np.quantile(values[values > 0], [1 / 3, 2 / 3])
            bins = (values > 0) * (1 + (values >= cuts[0]) + (values >= cuts[1]))
            each.append(normalized_mutual_info_score(bins, trial.clusters))
        assert score_trial(trial)["nmi"] == pytest.approx(np.mean(each), rel=2e-3)


def test_reading_b_scores_unexpressed_genes_as_zero(problem, panels):
    """The fixed genes, which are last, still form clusters."""
    log = problem.log * problem.genes["fixed"].to_numpy()[:, None]
    trial = make_trial(replace(problem, log=log), panels[0], reading="B")
    assert 0 < score_trial(trial)["nmi"] < 2 / len(trial.genes)


def test_coverage_is_added_to_the_quality_term(problem, panels):
    seen = ~problem.held_out
    coverage = Coverage(
        [Regression.from_values(to_z_scores(problem.log.T[seen].astype(float)), problem.targets[seen])]
    )
    for panel in panels:
        plain = score_trial(make_trial(problem, panel))
        covered = coverage(np.flatnonzero(np.r_[panel, True, True]))
        weighted = score_trial(make_trial(problem, panel, alpha=0.7, coverage_weight=2))
        assert weighted["coverage"] == pytest.approx(covered, rel=1e-4)
        expected = 0.7 * (plain["nmi"] + 2 * covered) + 0.3 * plain["parsimony"]
        assert weighted["reward"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(("size", "expected"), [(0, 1), (50, 150 / 235), (200, 0)])
def test_parsimony_has_the_papers_values(size, expected):
    assert compute_parsimony(size, 200, RewardSettings()) == pytest.approx(expected)


def test_reward_is_zero_below_two_genes_including_fixed_ones(problem):
    free = replace(problem, genes=problem.genes.assign(fixed=False))
    for count, is_rewarded in enumerate([False, False, True]):
        assert (
            score_trial(make_trial(free, np.arange(free.n_candidates) < count))["reward"] > 0
        ) == is_rewarded
    assert score_trial(make_trial(problem, np.zeros(problem.n_candidates, bool)))["reward"] > 0


def test_within_panel_normalizes_by_the_panel_total(data, problem):
    few_genes = np.arange(problem.n_candidates) < 3  # So few that some cells have none of them.
    trial = make_trial(problem, few_genes, within_panel=True)
    counts, _ = get_input_counts(data, trial)
    totals = counts.sum(axis=1, keepdims=True)
    assert (totals == 0).any()
    expected = to_z_scores(np.log1p(counts / np.maximum(totals, 1) * totals.mean()))
    np.testing.assert_allclose(trial.scaled, expected, atol=1e-4)


def test_thinning_is_binomial():
    counts = np.repeat(np.float32([[0], [1], [5]]), 20_000, axis=1)
    for total, thinned in zip([0, 1, 5], thin_counts(counts, 0.3, np.random.default_rng(0)), strict=True):
        frequencies = pd.Series(thinned).value_counts(normalize=True)
        np.testing.assert_allclose(frequencies, stats.binom.pmf(frequencies.index, total, 0.3), atol=0.01)


def test_deterministic_thinning_preserves_the_scaled_values(problem, panels, monkeypatch):
    monkeypatch.setattr(
        "genepanel_env.problem.sample.thin_counts", lambda counts, fraction, rng: counts * fraction
    )
    complete, thinned = (make_trial(problem, panels[3], thinning=fraction).scaled for fraction in (1, 0.1))
    np.testing.assert_allclose(thinned, complete, atol=1e-4)


@pytest.mark.parametrize("within_panel", [False, True])
def test_thinning_lowers_nmi_and_is_seeded(problem, panels, within_panel):
    def trial(seed, thinning=0.1):
        return make_trial(problem, panels[3], seed, thinning=thinning, within_panel=within_panel, subsample=1)

    assert score_trial(trial(0))["nmi"] < score_trial(trial(0, 1))["nmi"] - 0.2
    np.testing.assert_array_equal(trial(0).scaled, trial(0).scaled)
    assert not np.allclose(trial(0).scaled, trial(1).scaled)


@pytest.mark.parametrize(
    ("subsample", "max_count", "count"), [(0.5, None, 126), (0.5, 70, 70), (0.01, None, 50), (1, 9999, 252)]
)
def test_sample_draws_the_requested_fraction_without_replacement(problem, subsample, max_count, count):
    problem = replace(problem, held_out=np.arange(280) < 28)
    cells = CellSample(problem, RewardSettings(subsample=subsample, max_subsample=max_count), 0).cells
    assert len(cells) == len(set(cells)) == count


@pytest.mark.parametrize(
    "options",
    [
        {"coverage_weight": 1},
        {"assay_model": True, "discriminant_weight": 1, "coverage_weight": 1},
        {"reading": "B"},
        {"thinning": 0.5, "within_panel": True},
    ],
)
def test_batched_scores_equal_individual_scores(problem, panels, options):
    settings = RewardSettings(**options)
    samples = [CellSample(problem, settings, seed) for seed in (0, 1)]
    trials = [Trial(panel, sample) for sample in samples for panel in panels]
    alone = [score_trial(make_trial(problem, trial.panel, trial.sample.seed, **options)) for trial in trials]
    assert Reward(problem, settings, threads=3)(trials) == alone
    assert len({each["reward"] for each in alone}) > len(panels)


def test_discriminant_equals_the_posterior_of_scikit_learn(problem, panels, monkeypatch):
    monkeypatch.setattr("genepanel_env.problem.discriminant.RIDGE", 0)
    trial = make_trial(problem, panels[0], subsample=1)
    labels, class_weights = trial.reference, np.linspace(1, 3, len(problem.populations))
    sizes = np.bincount(labels)
    prior = np.sqrt(sizes) / np.sqrt(sizes).sum()
    model = LinearDiscriminantAnalysis(solver="lsqr").fit(trial.scaled, labels)
    posteriors = model.predict_proba(trial.scaled) * prior / model.priors_
    correct = posteriors[np.arange(len(labels)), labels] / posteriors.sum(axis=1)
    expected = np.average(np.bincount(labels, correct) / sizes, weights=prior * class_weights)
    assert 0.3 < expected < 0.99
    assert compute_discriminant(trial.scaled, [(labels, class_weights)]) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(("size", "expected"), [(None, 2.5), (99, 2.5), (100, 0), (500, 0)])
def test_default_discriminant_weight_is_zero_for_large_panels(size, expected):
    assert RewardSettings(discriminant_weight=None).resolve_weights(size).discriminant_weight == expected
    assert RewardSettings(discriminant_weight=1).resolve_weights(size).discriminant_weight == 1


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [({"assay_model": "False"}, "assay_model must be True or False"), ({"alpha": "0.5"}, "must be a number")],
)
def test_settings_reject_text_for_other_types(options, expected_message):
    with pytest.raises(InputError, match=expected_message):
        RewardSettings(**options)


def test_discriminant_is_added_to_the_quality_term(problem, panels):
    plain, weighted = (
        score_trial(make_trial(problem, panels[0], discriminant_weight=weight)) for weight in (0, 3)
    )
    assert "discriminant" not in plain
    assert weighted["reward"] == pytest.approx(plain["reward"] + 0.5 * 3 * weighted["discriminant"])

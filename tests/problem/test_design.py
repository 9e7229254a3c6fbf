"""Add-on panels, unsuitable genes, priorities and given lists."""

import numpy as np
import pandas as pd
import pytest
from anndata import AnnData

from genepanel_env import InputError, Problem, ProblemSettings, Trial, prepare
from genepanel_env.problem import prepare_for_panels
from genepanel_env.problem.reward import CellSample, Reward
from genepanel_env.settings.reward import get_assay_reward_settings

from .simulation import simulate

FORWARD = {"prefilter_methods": (), "prior_methods": "forward", "labels": "type"}


def get_markers(data, *types):
    return data.var_names[data.var["marks"].isin(types)].tolist()


def get_forward_types(data, problem):
    return data.var["marks"][problem.genes["name"][problem.priors["forward"]]].tolist()


@pytest.mark.parametrize("noise_count", [5, 150], ids=["explicit base", "summarized base"])
def test_add_ons_complement_the_base_panel(data, noise_count, tmp_path, assert_same, caplog):
    base = get_markers(data, 0, 1) + get_markers(data, -1)[:noise_count]
    problem = prepare(data, base_panel=[*base, "EGFP"], add=4, **FORWARD)
    assert problem.constraints.selection_count == 4
    assert problem.genes.query("origin == 'base'")["name"].tolist() == base
    assert problem.summary["absent_genes"]["base"] == ["EGFP"]
    assert "EGFP" in caplog.text
    assert set(get_forward_types(data, problem)) == {2, 3}

    reward = Reward(problem, get_assay_reward_settings(4))
    noise = problem.constraints.choose(
        data.var["marks"][problem.genes["name"][: problem.n_candidates]].to_numpy() < 0
    )
    sample = CellSample(problem, reward.settings, 0)
    better, worse = reward([Trial(problem.prior_panel("forward"), sample), Trial(noise, sample)])
    assert better["coverage"] > worse["coverage"] > 0.2
    problem.save(tmp_path / "problem.npz")
    assert_same(Problem.load(tmp_path / "problem.npz"), problem)


def test_included_genes_count_towards_add_unless_the_base_has_them(data):
    problem = prepare(
        data, base_panel=["G1", "G2"], include=["G2", "G3", "EGFP"], allow_absent=True, add=6, **FORWARD
    )
    assert problem.constraints.selection_count == 4
    assert problem.summary["absent_genes"]["include"] == ["EGFP"]


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"include": "EGFP"}, "EGFP.*--allow-absent"),
        ({"base_panel": "EGFP", "add": 3}, "--base-panel: .*EGFP"),
        ({"base_panel": "G1", "size": 3}, "use --add"),
        ({"add": 3}, "needs --base-panel"),
        ({"distinguish": ["type 0"]}, "takes pairs"),
        ({"distinguish": ["type 0", "type 0"]}, "share cells"),
        ({"priority_types": "Treg"}, "'Treg' is not one of the populations: type 0, type 1"),
        ({"min_markers": 3, "size": 11}, r"--min-markers \(3\) needs 12 genes"),
    ],
)
def test_invalid_design_raises(data, options, expected_message):
    with pytest.raises(InputError, match=expected_message):
        prepare(data, **FORWARD | options)


def test_unsuitable_genes_are_excluded_and_an_abundant_marker_is_not(data):
    counts, rng = data.to_df(), np.random.default_rng(0)
    names = dict(zip(get_markers(data, 1), ["FOS", "XIST", "RP11-290F20.3", "FTH1P3"], strict=False))
    counts = counts.rename(columns=names).assign(
        ACTB=rng.poisson(60, len(data)), INS=rng.poisson(np.where(data.obs["type"] == "type 0", 900, 10))
    )
    named, suspects = AnnData(counts.astype("float32"), data.obs), {"ACTB", "INS", *names.values()}

    def get_eligible(*categories):
        problem = prepare(named, allow_categories=categories, **FORWARD | {"prior_methods": ()})
        return suspects & set(problem.genes["name"])

    assert get_eligible() == {"INS"}
    assert get_eligible("ubiquitous", "sex-specific") == {"INS", "ACTB", "XIST"}
    assert get_eligible("stress", "unnamed", "pseudogene") == {"INS", "FOS", "RP11-290F20.3", "FTH1P3"}


def test_marker_of_a_rare_type_is_screened_under_ambient_counts():
    data = simulate((200, 200, 8), markers=20, marked=60)
    ambient = np.random.default_rng(0).poisson(2, data.shape) * (data.var["marks"] == 2).to_numpy()
    data.X = (data.X.toarray() + ambient).astype(np.float32)
    problem = prepare(data, size=6, max_screened_genes=30, extra_candidates=0, **FORWARD)
    assert 2 in data.var["marks"][problem.genes["name"]].tolist()


def test_summary_names_the_top_markers_that_a_constraint_removed(data):
    problem = prepare(data, exclude=get_markers(data, 2), **FORWARD)
    removed = pd.DataFrame(problem.summary["removed_markers"])
    assert set(removed["gene"]) == set(problem.summary["top_markers"]["type 2"]) <= set(get_markers(data, 2))
    assert set(removed["reason"]) == {"--exclude"}


@pytest.fixture(scope="module")
def six_types():
    data = simulate([120, 110, 100, 90, 30, 30], genes=300, marked=4)
    data.obs["lineage"] = np.where(
        data.obs["type"].isin(["type 4", "type 5"]), "rare", data.obs["type"] + " lineage"
    )
    return data


@pytest.mark.parametrize(
    ("options", "types"),
    [
        ({"priority_types": "TYPE 5"}, {5}),
        ({"distinguish": [("type 4", "type 5")]}, {4, 5}),
        ({"priority_types": "rare", "labels": ("lineage", "type")}, {4, 5}),
    ],
)
def test_priority_adds_markers_of_the_named_types(six_types, options, types):
    plain, prioritized = (prepare(six_types, size=8, **FORWARD | changes) for changes in ({}, options))
    counts = [
        sum(index in types for index in get_forward_types(six_types, problem))
        for problem in (plain, prioritized)
    ]
    assert counts[1] >= counts[0] + 2


def test_any_panel_has_the_minimum_of_markers(six_types):
    problem = prepare(six_types, size=14, min_markers=2, **FORWARD)
    priority = np.random.default_rng(0).random(problem.n_candidates)
    marked = problem.genes["marked_population"][: problem.n_candidates][problem.constraints.choose(priority)]
    assert (np.bincount(marked[marked >= 0], minlength=6) >= 2).all()
    markers = problem.genes.query("marked_population >= 0")
    assert np.mean(six_types.var["marks"][markers["name"]].to_numpy() == markers["marked_population"]) > 0.8


def test_listed_genes_are_candidates_despite_the_constraints(data):
    lists = {"first": ["G1", "G2", "EGFP"], "second": ["g2", "G3"]}
    problem, masks = prepare_for_panels(
        data, lists, ProblemSettings(exclude="G1", allow_absent=True, **FORWARD)
    )
    assert {name: problem.names(mask) for name, mask in masks.items()} == {
        "first": ["G1", "G2"],
        "second": ["G2", "G3"],
    }
    assert problem.summary["absent_genes"]["panels"] == {"first": ["EGFP"], "second": []}
    with pytest.raises(InputError, match=r"--panel first: .*EGFP"):
        prepare_for_panels(data, lists, ProblemSettings(**FORWARD))

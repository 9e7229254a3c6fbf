import io
import json
from dataclasses import FrozenInstanceError, replace

import numpy as np
import pytest

from genepanel_env import InputError, Problem, prepare
from genepanel_env.problem.problem import FORMAT_VERSION


@pytest.fixture
def saved(problem, tmp_path):
    problem.save(tmp_path / "problem")
    return tmp_path / "problem"


def rewrite_archive(path, header=None, **changes):
    """Change the header's entries, or the archive's arrays. None removes one."""

    def changed(entries, changes):
        return {name: value for name, value in (entries | changes).items() if value is not None}

    with np.load(path) as archive:
        arrays = dict(archive)
    text = json.dumps(changed(json.loads(arrays["header"].tobytes()), header or {}))
    with path.open("wb") as file:
        np.savez(file, **changed(arrays, {"header": np.frombuffer(text.encode(), np.uint8), **changes}))


def test_values_are_those_of_the_input(data):
    data = data.copy()
    data.X = data.X.multiply(np.arange(len(data))[:, None] % 50 > 0).tocsr()  # Empty cells shift the rows.
    problem = prepare(
        data, include=["G7", "G3"], prefilter_methods="kbest", prior_methods=(), extra_candidates=5
    )
    complete = data.X.toarray()[problem.rows]
    counts = complete[:, problem.genes["column"]].T
    assert problem.rows.tolist() == [row for row in range(len(data)) if row % 50]
    assert problem.genes["name"].tolist() == data.var_names[problem.genes["column"]].tolist()
    np.testing.assert_array_equal(problem.counts, counts)
    np.testing.assert_array_equal(problem.depth, complete.sum(axis=1))
    np.testing.assert_allclose(problem.log, np.log1p(1e4 * counts / complete.sum(axis=1)), rtol=1e-5)


@pytest.mark.parametrize("reference", ["consensus", "louvain"])
def test_labels_in_the_file_change_nothing(data, assert_same, reference):
    bare, labeled = data.copy(), data.copy()
    bare.obs, bare.var = bare.obs[[]], bare.var[[]]
    misleading = np.random.default_rng(0).permutation(data.obs["type"].to_numpy())
    misleading[:20] = None
    for column in ("cell_type", "label", "labels", "louvain", "leiden", "batch"):
        labeled.obs[column] = misleading
    labeled.var["highly_variable"] = data.var["marks"] < 0
    labeled.obsm["X_pca"] = np.eye(4)[data.obs["type"].factorize()[0]]
    assert_same(*(prepare(each, size=12, pseudo_label_method=reference) for each in (bare, labeled)))


def test_the_same_fraction_of_each_population_is_held_out(data):
    data = data.copy()
    data.obs.iloc[:4, 0] = "rare"
    problem = prepare(data, labels="type", holdout=0.2, prefilter_methods=(), prior_methods=())
    sizes = np.bincount(problem.labels)
    assert sizes[0] == 4
    assert np.bincount(problem.labels, problem.held_out).tolist() == (sizes // 5).tolist()


def test_a_saved_problem_loads_the_same(problem, saved, assert_same):
    assert_same(Problem.load(saved), problem)
    stream = io.BytesIO()
    problem.save(stream)
    saved.write_bytes(stream.getvalue())
    assert_same(Problem.load(saved), problem)


def test_names_that_resemble_other_types_round_trip(problem, tmp_path, assert_same):
    odd = problem.genes.copy()
    odd.loc[:4, "name"] = ["NA", "007", "Tcrδ", 'a,"b"', "null"]
    problem = replace(problem, genes=odd, priors={"empty": np.array([], int)})
    problem.save(tmp_path / "odd.npz")
    loaded = Problem.load(tmp_path / "odd.npz")
    assert_same(loaded, problem)
    assert loaded.prior_panel("empty").sum() == 10


CORRUPTIONS = {
    "missing": lambda path: path.unlink(),
    "empty": lambda path: path.write_bytes(b""),
    "text": lambda path: path.write_text("gene\nG1\n"),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-100]),
    "pickled": lambda path: rewrite_archive(path, depth=np.array([{}])),
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_corrupt_file_raises(saved, corruption):
    CORRUPTIONS[corruption](saved)
    with pytest.raises(InputError, match="is not a saved problem"):
        Problem.load(saved)


@pytest.mark.parametrize("changes", [{"log": None}, {"header": {"format_version": None}}], ids=str)
def test_incomplete_archive_raises(saved, changes):
    rewrite_archive(saved, **changes)
    with pytest.raises(InputError, match="is not a saved problem"):
        Problem.load(saved)


def test_flipped_byte_raises_or_changes_nothing(problem, saved, assert_same):
    complete = saved.read_bytes()
    # Beside the data, the first member's start and the index at the end.
    for position in [*range(0, 120, 3), *range(120, len(complete), len(complete) // 40), *range(-120, 0)]:
        corrupt = bytearray(complete)
        corrupt[position] ^= 0xFF
        saved.write_bytes(corrupt)
        try:
            assert_same(Problem.load(saved), problem)
        except InputError as error:
            assert "corrupt" in str(error)


def test_a_newer_file_asks_for_an_upgrade(saved):
    rewrite_archive(saved, {"format_version": FORMAT_VERSION + 1, "settings": {"unheard_of": 1}}, log=None)
    with pytest.raises(InputError, match="newer genepanel"):
        Problem.load(saved)


def test_a_problem_is_read_only_when_made_and_when_loaded(problem, saved):
    for each in (problem, Problem.load(saved)):
        for array in (each.log, each.counts, each.labels, each.targets, each.held_out, *each.priors.values()):
            with pytest.raises(ValueError, match="read-only"):
                array[0] = 0
        with pytest.raises(FrozenInstanceError):
            each.log = None


def test_names_and_masks_convert_both_ways(problem):
    panel = np.arange(problem.n_candidates) % 4 == 1
    names = problem.names(panel)
    assert names == [*problem.genes["name"][1 : problem.n_candidates : 4], "G7", "G3"]
    assert (problem.to_mask(names[::-1]) == panel).all()
    assert problem.names(set(names)) == names
    assert problem.names(names[0]) == [names[0], "G7", "G3"]
    assert problem.names([]) == ["G7", "G3"]


def test_names_rejects_indices_and_probabilities(problem):
    for panel in (np.array([3, 5, 8]), np.ones(5, bool), np.full(problem.n_candidates, 0.3)):
        with pytest.raises(InputError, match="a panel"):
            problem.names(panel)


def test_prior_panel_is_truncated_or_padded(problem):
    problem = replace(problem, priors={"long": np.arange(30)[::-1], "short": np.array([25, 20])})
    assert np.flatnonzero(problem.prior_panel("long")).tolist() == list(range(20, 30))
    assert problem.prior_panel("short").sum() == 10
    assert problem.prior_panel("short")[[20, 25]].all()
    free = replace(problem, settings=replace(problem.settings, size=None))
    assert np.flatnonzero(free.prior_panel("short")).tolist() == [20, 25]

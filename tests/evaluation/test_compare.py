import logging
import threading
import warnings
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pytest
from threadpoolctl import threadpool_info

from genepanel_env import InputError, RewardSettings, selectors
from genepanel_env.data import DataSettings, load_cells
from genepanel_env.evaluation import compare, comparison, evaluate
from genepanel_env.utils.parallel import thread_map

FAST_OPTIONS = {"labels": "type", "classifiers": ["knn"]}


def select_first_genes(cells, size, seed):
    return cells.names[:size]


def test_method_names_match_the_exported_selectors():
    assert {*comparison.METHOD_NAMES} ^ {*selectors.__all__} == {"all_genes", "Ranking", "pseudo_labels"}


def test_scores_overlaps_and_saved_panels(data, tmp_path):
    methods = ["kbest", "random_genes", "all_genes"]
    result = compare(data, 15, extra={"mine": select_first_genes}, methods=methods, **FAST_OPTIONS)
    assert result.scores["genes"].to_dict() == {"mine": 15, "kbest": 15, "random_genes": 15, "all_genes": 120}
    assert result.scores.loc["kbest", "seconds"] > 0
    assert result.overlaps.loc["mine"].tolist()[:2] == [15, 15]
    assert result.overlaps.loc["mine", "random_genes"] < 6
    result.save(tmp_path)
    assert pd.read_csv(tmp_path / "panels.csv")["kbest"].tolist() == selectors.kbest(data, size=15)


def test_failure_is_reported_and_other_methods_finish(data):
    extra = {
        "crashes": lambda cells, size, seed: 1 / 0,
        "short": lambda cells, size, seed: ["Gene1"] * size,
        "unknown_gene": lambda cells, size, seed: ["Nonesuch"],
    }
    result = compare(data, 5, extra=extra, methods=["kbest"], **FAST_OPTIONS)
    assert result.scores.index.tolist() == ["kbest"]
    assert "crashes failed: ZeroDivisionError" in str(result)
    assert result.failures["short"] == "the returned panel has 1 genes, but size is 5"
    assert "Nonesuch" in result.failures["unknown_gene"]
    with pytest.raises(InputError, match="no method returned a panel; crashes failed"):
        compare(data, 5, extra=extra, methods=[], **FAST_OPTIONS)


@pytest.mark.parametrize("unlabeled_count", [0, 30])
def test_methods_receive_no_label_information(data, unlabeled_count):
    calls = []

    def record_labels(cells, size, seed):
        calls.append((len(cells), cells.labels))
        return cells.names[:size]

    data.obs["type"] = data.obs["type"].mask(np.arange(150) < unlabeled_count)
    compare(data, 5, extra={"mine": record_labels}, methods=[], **FAST_OPTIONS)
    assert calls == [(150, None)]


def test_methods_receive_no_level_of_a_label_hierarchy(data):
    received = []

    def record_cells(cells, size, seed):
        received.append(cells)
        return cells.names[:size]

    data.obs["coarse"] = data.obs["type"] == "a"
    compare(data, 5, extra={"mine": record_cells}, methods=[], labels=("coarse", "type"), classifiers=[])
    assert received[0].labels is None
    assert received[0].label_levels is None


@pytest.mark.parametrize(
    ("size", "method", "expected_message"), [(0, "hrg", "1 to"), (121, "hrg", "120"), (5, "x", "'x'")]
)
def test_invalid_arguments_raise(data, size, method, expected_message):
    with pytest.raises(InputError, match=expected_message):
        compare(data, size, methods=[method], **FAST_OPTIONS)


def test_dask_result_equals_local_result(data):
    distributed = pytest.importorskip("distributed")
    options = {"methods": ["kbest", "random_genes"], **FAST_OPTIONS}
    local = compare(data, 5, **options)
    with distributed.LocalCluster(
        n_workers=1,
        threads_per_worker=1,
        processes=False,
        protocol="tcp",
        host="127.0.0.1",
        dashboard_address=None,
    ) as cluster:
        remote = compare(data, 5, settings=DataSettings(scheduler=cluster.scheduler_address), **options)
    assert remote.panels == local.panels
    assert remote.scores.drop(columns="seconds").equals(local.scores.drop(columns="seconds"))


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"methods": "hrg"}, "must be a list"),
        ({"methods": ["hrg"], "extra": {"hrg": select_first_genes}}, "both methods and extra"),
    ],
)
def test_ambiguous_method_names_raise(data, options, expected_message):
    with pytest.raises(InputError, match=expected_message):
        compare(data, 5, **options)


def test_parallel_methods_equal_direct_calls_and_restore_global_state(data, monkeypatch):
    cells = load_cells(data)
    cells = replace(cells, genes=cells.genes.assign(usable=np.arange(120) % 3 > 0))
    methods = ["svm", "hrg", "kbest", "cellbrf", "cluster_markers", "gene_basis"]
    expected = {name: getattr(selectors, name)(cells, size=6, seed=2) for name in methods}
    monkeypatch.setattr(comparison, "thread_map", partial(thread_map, threads=3))
    compare(cells, 6, methods=["kbest"], classifiers=())  # Completes the lazy imports.
    state = list(warnings.filters), threadpool_info()
    result = compare(cells, 6, methods=methods, classifiers=(), seed=2)
    assert list(result.panels.items()) == list(expected.items())
    assert (warnings.filters, threadpool_info()) == state


def test_extra_methods_run_in_the_calling_thread_and_progress_is_logged(data, caplog):
    threads = []

    def record_thread(cells, size, seed):
        threads.append(threading.current_thread())
        return cells.names[:size]

    with caplog.at_level(logging.INFO, "genepanel_env"):
        compare(data, 5, extra=dict.fromkeys("ab", record_thread), methods=["kbest"], **FAST_OPTIONS)
    assert threads == [threading.current_thread()] * 2
    finished = [message.split()[1:3] for message in caplog.messages if message.startswith("Finished")]
    assert sorted(name for name, _ in finished) == ["a", "b", "kbest"]
    assert [count for _, count in finished] == ["(1", "(2", "(3"]


def test_assay_scores_equal_those_of_evaluate(data):
    assay = RewardSettings(thinning=0.02)
    result = compare(data, 10, methods=["kbest"], assay=assay, **FAST_OPTIONS)
    expected = evaluate(data, result.panels, assay=assay, **FAST_OPTIONS).scores
    assert result.scores.drop(columns="seconds").equals(expected)
    unthinned = evaluate(data, result.panels, assay=RewardSettings(), **FAST_OPTIONS).scores
    assert expected.loc["kbest", "assay_accuracy"] < unthinned.loc["kbest", "assay_accuracy"]

"""The selectors against reference implementations."""

import numpy as np
from sklearn.ensemble import RandomForestClassifier

from genepanel_env import selectors
from genepanel_env.selectors.ranking import select_usable_genes

from .harness import DatasetStore, ExperimentRunner, register_experiment, time_call

SMALL_DATASETS = ["goolam", "engel", "darmanis_420", "cellbench_3cl_2protocols"]
LARGE_DATASETS = ["baron_mouse1", "baron_mouse2", "han_bladder_2100", "pbmc3k", "zheng_pbmc_facs", "cao"]
TIMED_TREE_COUNT = 50


def run_cellbrf(store: DatasetStore, dataset: str, seed: int) -> dict:
    cells = store.load_cells(dataset)
    return {"genes": selectors.cellbrf(cells, n_clusters=len(np.unique(cells.labels)), seed=seed)}


def compute_jaccard_index(first: list[str], second: list[str]) -> float:
    return len(set(first) & set(second)) / len(set(first) | set(second))


@register_experiment
def cellbrf_agreement(runner: ExperimentRunner) -> None:
    """Jaccard index of our CellBRF's genes with another seed's, and with the reference implementation's."""
    table = runner.run_jobs(run_cellbrf, dataset=SMALL_DATASETS + LARGE_DATASETS, seed=[0]).set_index(
        "dataset"
    )
    repeats = runner.run_jobs(run_cellbrf, dataset=SMALL_DATASETS, seed=[1]).set_index("dataset")["genes"]
    genes, directory = table["genes"], runner.store.cellbrf_directory
    table["with another seed"] = {
        name: compute_jaccard_index(genes[name], repeats[name]) for name in repeats.index
    }
    if directory:
        table["with the reference"] = [
            compute_jaccard_index(genes[name], (directory / f"{name}.txt").read_text().split())
            for name in genes.index
        ]
    caption = "" if directory else "Without --cellbrf-directory, the reference implementation is omitted."
    runner.add_table(table.assign(genes=genes.map(len)).drop(columns="seed"), caption)


def time_forests(store: DatasetStore, dataset: str) -> dict:
    cells = select_usable_genes(store.load_cells(dataset))
    selectors.random_forest(cells, labels=cells.labels, trees=1)  # Loads or compiles the kernels.
    ranking, seconds = time_call(selectors.random_forest, cells, labels=cells.labels, trees=TIMED_TREE_COUNT)
    row = {"cells": len(cells), "genes": len(cells.genes), "ours": seconds}
    model = RandomForestClassifier(TIMED_TREE_COUNT, bootstrap=False, random_state=0)
    for layout, values in {"dense": cells.log.toarray(order="F"), "sparse": cells.log.tocsc()}.items():
        row[f"scikit-learn, {layout}"] = time_call(model.fit, values, cells.labels)[1]
    return row | {"correlation": np.corrcoef(ranking.scores, model.feature_importances_)[0, 1]}


@register_experiment
def forest_speed(runner: ExperimentRunner) -> None:
    """CPU seconds for 50 trees, and the correlation of our importances with scikit-learn's."""
    runner.add_table(runner.run_jobs(time_forests, dataset=["baron_mouse2", "pbmc3k"]).set_index("dataset"))

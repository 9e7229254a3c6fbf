"""Each job selects panels without labels, and scores them."""

import warnings
from functools import lru_cache
from typing import Any

from anndata import AnnData

from genepanel_agents import Settings, Trainer
from genepanel_env import Problem, ProblemSettings, prepare
from genepanel_env.settings import extract_settings
from genepanel_env.settings.migration import VERSION_1_PROBLEM_OPTIONS

from ..papers.harness import DatasetStore
from .protocols import Protocol, load_split

# Variants that share a problem come first, so that it is prepared once.
VARIANTS: dict[str, dict[str, Any]] = {
    "default": {},
    "no training": {"steps": 0},
    "no discriminant term": {"discriminant_weight": 0.0},
    "no coverage term": {"coverage_weight": 0.0},
    "no exact gains": {"exact_gains": False},
    "no assay model": {"assay_model": False},
    "unsuitable genes allowed": {"allow_categories": VERSION_1_PROBLEM_OPTIONS["allow_categories"]},
}
RELEASE_VARIANT = "the options of 0.1.0"
RELEASE_OPTIONS = VERSION_1_PROBLEM_OPTIONS | {
    "discriminant_weight": 0.0,
    "max_subsample": 3000,
    "critic": "effect",
    "steps": 160,
    "convergence_tolerance": 0.0,
    "warm_start": 3.0,
    "actor_bias_learning_rate": 0.7,
    "buffer_size": 24,
}
"""As listed in CHANGELOG.md."""
BATCH_COLUMNS = {"kang_ifnb": "condition", "cellbench_3cl_2protocols": "batch"}


def run_genepanel(
    store: DatasetStore, protocol: Protocol, dataset: str, size: int | None, seed: int, method: str
) -> dict[str, Any]:
    """Score the panel of one of the `VARIANTS`, or of `RELEASE_VARIANT`."""
    options = RELEASE_OPTIONS if method == RELEASE_VARIANT else VARIANTS[method]
    split = load_split(store.data_directory, dataset, protocol)
    settings = Settings(size=size, seed=seed, threads=1, allowed=split.allowed, **options)
    problem = _prepare_problem(store, protocol, dataset, extract_settings(settings, ProblemSettings))
    genes = problem.names(Trainer(problem, settings).run())
    return split.score_panel(genes) | {"genes": len(genes), "panel": genes}


def run_leiden_markers(store: DatasetStore, protocol: Protocol, dataset: str, sizes: list[int]) -> list[dict]:
    """Score the top Wilcoxon markers of scanpy's Leiden clusters: of the pilot, if there is one."""
    split = load_split(store.data_directory, dataset, protocol)
    genes = _rank_leiden_markers(split.reference if split.pilot is None else split.pilot, split.allowed)
    return [
        {"size": size, "method": "Leiden markers", "seed": 0} | split.score_panel(genes[:size])
        for size in sizes
    ]


def run_with_batches(store: DatasetStore, dataset: str, seed: int, batch_key: bool) -> dict[str, float]:
    """Return the NMI of a 50-gene panel's clusters to the types and to the batches."""
    split, column = load_split(store.data_directory, dataset, "suite"), BATCH_COLUMNS[dataset]
    cells = split.reference.copy()
    cells.obs["batch"] = (
        load_split(store.data_directory, dataset, "all_cells").test.obs[column].to_numpy()[::2]
    )
    settings = Settings(size=50, seed=seed, threads=1, batch_key="batch" if batch_key else None)
    problem = prepare(cells, settings)
    genes = problem.names(Trainer(problem, settings).run())
    targets = {"NMI to type": "cell_type", "NMI to batch": column}
    return {name: split.score_panel(genes, target)["ideal_seurat_nmi"] for name, target in targets.items()}


@lru_cache(1)
def _prepare_problem(
    store: DatasetStore, protocol: Protocol, dataset: str, settings: ProblemSettings
) -> Problem:
    split = load_split(store.data_directory, dataset, protocol)
    return prepare(split.reference, settings, pilot=split.pilot)


def _rank_leiden_markers(counts: AnnData, allowed: tuple[str, ...]) -> list[str]:
    """scanpy's tutorial on 2,000 variable genes. The clusters add their next marker in turn."""
    import scanpy as sc

    cells = counts.copy()
    with warnings.catch_warnings(action="ignore"):
        sc.pp.filter_genes(cells, min_cells=3)
        sc.pp.normalize_total(cells, target_sum=1e4)
        sc.pp.log1p(cells)
        sc.pp.highly_variable_genes(cells, n_top_genes=2000)
        scaled = sc.pp.scale(cells[:, cells.var["highly_variable"]].copy(), max_value=10, copy=True)
        sc.pp.pca(scaled)
        sc.pp.neighbors(scaled, transformer="sklearn")
        sc.tl.leiden(scaled, flavor="igraph", n_iterations=2)
        cells = cells[:, cells.var_names.isin(allowed) if allowed else cells.var["highly_variable"]].copy()
        cells.obs["leiden"] = scaled.obs["leiden"]
        sc.tl.rank_genes_groups(cells, "leiden", method="wilcoxon")
    rankings = [
        iter(sc.get.rank_genes_groups_df(cells, group)["names"])
        for group in cells.obs["leiden"].cat.categories
    ]
    genes: dict[str, None] = {}
    for turn in range(min(cells.n_vars, 300)):
        genes[next(gene for gene in rankings[turn % len(rankings)] if gene not in genes)] = None
    return list(genes)

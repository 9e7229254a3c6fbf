"""Sections on the clustering alone."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import combinations, product
from pathlib import Path

import numpy as np
from library_stack import cluster_with_libraries, cluster_with_scanpy, run_igraph_louvain
from sklearn.decomposition import PCA

from genepanel_env.clustering import (
    cluster,
    cluster_batch,
    compute_principal_components,
    find_nearest_neighbors,
    louvain,
    nmi,
    standardize,
    standardize_within_panel,
)
from genepanel_env.clustering.graph import build_overlap_graph
from genepanel_env.clustering.neighbors import find_neighbors_in_tree_order
from genepanel_env.clustering.pipeline import COMPONENT_COUNT, NEIGHBOR_COUNT, RESOLUTION
from genepanel_env.utils.parallel import thread_map

from .measure import (
    CELL_COUNTS,
    DEFAULT_DATASET,
    Row,
    format_number,
    format_ratio,
    load_panel,
    load_variable_genes,
    sample_panels,
    time_interleaved,
)

LOUVAIN_RUNS = 5
BATCH_SIZE = 16
PCA_SOLVERS = ("covariance_eigh", "arpack", "randomized")


def measure_clustering(data_directory: Path | None) -> Iterator[Row]:
    cases = [(DEFAULT_DATASET, cells, genes) for genes in (50, 300, 500) for cells in CELL_COUNTS]
    for name, cell_count, gene_count in [*cases, *product(("pbmc3k", "zheng_pbmc_facs"), [1000], (50, 300))]:
        scaled = load_panel(data_directory, name, cell_count, gene_count)
        times = _compare_clustering(scaled, "library stack", cluster_with_libraries)
        yield {"data": name, "cells": f"{cell_count:,}", "genes": gene_count, **times}


def measure_scanpy(data_directory: Path | None) -> Iterator[Row]:
    for cell_count in CELL_COUNTS:
        scaled = load_panel(data_directory, cell_count=cell_count)
        yield {"cells": f"{cell_count:,}", **_compare_clustering(scaled, "scanpy", cluster_with_scanpy)}


def _compare_clustering(scaled: np.ndarray, name: str, baseline: Callable[[np.ndarray], np.ndarray]) -> Row:
    ours, theirs = time_interleaved(partial(cluster, scaled), partial(baseline, scaled), seconds=3)
    return {
        "`cluster`, ms": format_number(ours),
        f"{name}, ms": format_number(theirs),
        "ratio": format_ratio(theirs / ours),
    }


def measure_agreement(data_directory: Path | None) -> Iterator[Row]:
    cases = [
        (DEFAULT_DATASET, 1000, 50),
        (DEFAULT_DATASET, 4000, 500),
        ("pbmc3k", None, 50),
        ("pbmc3k", None, 300),
    ]
    for name, cell_count, gene_count in cases:
        scaled = load_panel(data_directory, name, cell_count, gene_count)
        graph, theirs = run_igraph_louvain(scaled, LOUVAIN_RUNS)
        ours = [cluster(scaled, seed).tolist() for seed in range(LOUVAIN_RUNS)]
        compute_modularity = partial(graph.modularity, weights="weight", resolution=RESOLUTION)
        scores = {
            "NMI, ours to igraph": [nmi(*pair) for pair in product(ours, theirs)],
            "NMI, igraph to igraph": [nmi(*pair) for pair in combinations(theirs, 2)],
            "modularity, ours": list(map(compute_modularity, ours)),
            "modularity, igraph": list(map(compute_modularity, theirs)),
        }
        row = {"data": name, "cells": f"{len(scaled):,}", "genes": gene_count}
        yield row | {header: f"{np.mean(values):.3f}" for header, values in scores.items()}


def measure_growth(data_directory: Path | None) -> Iterator[Row]:
    sizes = (12_500, 25_000, 50_000, 100_000)
    times = time_interleaved(*(partial(cluster, _simulate_panel(data_directory, size)) for size in sizes))
    exponents = ["", *(f"{exponent:.2f}" for exponent in np.diff(np.log(times)) / np.diff(np.log(sizes)))]
    for size, elapsed, exponent in zip(sizes, times, exponents, strict=True):
        yield {
            "simulated cells": f"{size:,}",
            "ms": format_number(elapsed),
            "exponent since the last row": exponent,
        }


def _simulate_panel(data_directory: Path | None, cell_count: int) -> np.ndarray:
    """Draw Poisson counts at the mean of a real cell's neighbors. Mere copies would be deduplicated."""
    rng, counts = np.random.default_rng(0), load_variable_genes(data_directory).counts[:, :50].toarray()
    neighbors = find_nearest_neighbors(compute_principal_components(np.log1p(counts)), NEIGHBOR_COUNT)
    return standardize(np.log1p(rng.poisson(rng.choice(counts[neighbors].mean(axis=1), cell_count))).T)


def measure_stages(data_directory: Path | None) -> Iterator[Row]:
    for gene_count, cell_count in product((50, 500), (CELL_COUNTS[0], CELL_COUNTS[-1])):
        scaled = load_panel(data_directory, cell_count=cell_count, gene_count=gene_count)
        points = compute_principal_components(scaled)
        neighbors = find_neighbors_in_tree_order(points, NEIGHBOR_COUNT)[1]
        stages = {
            "PCA, ms": partial(compute_principal_components, scaled),
            "neighbors, ms": partial(find_neighbors_in_tree_order, points, NEIGHBOR_COUNT),
            "graph, ms": partial(build_overlap_graph, neighbors, cell_count),
            "Louvain, ms": partial(louvain, build_overlap_graph(neighbors, cell_count)),
        }
        times = map(format_number, time_interleaved(*stages.values(), seconds=0.5))
        yield {"cells": f"{cell_count:,}", "genes": gene_count, **dict(zip(stages, times, strict=True))}


def measure_pca(data_directory: Path | None) -> Iterator[Row]:
    for cell_count, gene_count in product(CELL_COUNTS[:2], (50, 500)):
        scaled = load_panel(data_directory, cell_count=cell_count, gene_count=gene_count)
        models = [PCA(COMPONENT_COUNT, svd_solver=solver, random_state=0) for solver in PCA_SOLVERS]
        ours, *theirs = time_interleaved(
            partial(compute_principal_components, scaled),
            *(partial(model.fit_transform, scaled) for model in models),
        )
        expected = PCA(COMPONENT_COUNT, svd_solver="covariance_eigh").fit_transform(scaled.astype(float))
        errors = np.abs(compute_principal_components(scaled)) - np.abs(expected)
        yield {
            "cells": f"{cell_count:,}",
            "genes": gene_count,
            "ours, ms": format_number(ours),
            **{
                f"`{solver}`, ms": format_number(elapsed)
                for solver, elapsed in zip(PCA_SOLVERS, theirs, strict=True)
            },
            "ratio to the fastest": format_ratio(min(theirs) / ours),
            "relative error": f"{np.linalg.norm(errors) / np.linalg.norm(expected):.0e}",
        }


def measure_batch(data_directory: Path | None) -> Iterator[Row]:
    for cell_count, gene_count in ((300, 50), (1000, 50), (1000, 300), (4000, 50)):
        task = partial(_cluster_panels, *sample_panels(data_directory, cell_count, gene_count, BATCH_SIZE))
        yield _compare_thread_counts(f"{BATCH_SIZE} panels of {gene_count} genes, {cell_count:,} cells", task)
    rows = np.random.default_rng(0).integers(2**15, size=(BATCH_SIZE, 2**18))
    yield _compare_thread_counts(
        "control: NumPy sorts", partial(thread_map, lambda row: np.sort(row)[0], rows)
    )


def _cluster_panels(counts: np.ndarray, panels: list[np.ndarray], threads: int) -> list[np.ndarray]:
    return cluster_batch(
        lambda i: standardize_within_panel(counts, panels[i]), range(len(panels)), threads=threads
    )


def _compare_thread_counts(name: str, task: Callable[[int], list]) -> Row:
    one, two = time_interleaved(partial(task, 1), partial(task, 2), clock=time.perf_counter)
    times = {"1 thread, ms": format_number(one), "2 threads, ms": format_number(two)}
    return {
        "task": name,
        **times,
        "ratio": format_ratio(one / two),
        "same results": np.array_equal(task(1), task(2)),
    }

"""The four general-purpose supervised feature selectors of the RiGPS pre-filter."""

from itertools import combinations

import numpy as np
from scipy import sparse

from ..data import Cells
from .forest import compute_gini_importance, quantize
from .markers import compute_f_statistics
from .matrices import iterate_gene_chunks
from .preprocessing import encode_labels, sample_balanced_rows
from .ranking import Ranking, count_outliers, select_top_genes, selector


@selector
def random_forest(
    data: Cells,
    *,
    size: int | None = None,
    seed: int = 0,
    labels: np.ndarray | None = None,
    trees: int = 1000,
) -> Ranking:
    """Select genes by their Gini importance in a random forest without bootstrap.

    Parameters
    ----------
    data
        A path, an AnnData or `Cells`. None selects the demo data.
    size
        Number of genes. If None, those at least 2 standard deviations above the mean importance.
    seed
        Seed of the forest and the pseudo-labels.
    labels
        One class per cell. If None, the result of `pseudo_labels`.
    trees
        Number of trees.

    Returns
    -------
    Ranking
        Scores are importances, which sum to 1.
    """
    importance = compute_gini_importance(quantize(data.log), encode_labels(data, labels, seed), trees, seed)
    return select_top_genes(data, importance, size or count_outliers(importance, 2))


@selector
def svm(
    data: Cells,
    *,
    size: int | None = None,
    seed: int = 0,
    labels: np.ndarray | None = None,
    max_cells: int = 5000,
) -> Ranking:
    """Select genes by their absolute weights in one-vs-one linear SVMs.

    Parameters
    ----------
    data
        A path, an AnnData or `Cells`. None selects the demo data.
    size
        Number of genes. If None, 5% of the genes.
    seed
        Seed of the cell sample and the pseudo-labels.
    labels
        One class per cell. If None, the result of `pseudo_labels`.
    max_cells
        The largest classes are subsampled to this total, because the kernel matrix is quadratic in it.

    Returns
    -------
    Ranking
        Scores are absolute weights, summed over all pairs of classes.
    """
    labels = encode_labels(data, labels, seed)
    rows = sample_balanced_rows(labels, max_cells, seed)
    weights = _sum_absolute_weights(data.log[rows], labels[rows])
    return select_top_genes(data, weights, size or _count_five_percent(data))


@selector
def rfe(
    data: Cells,
    *,
    size: int | None = None,
    seed: int = 0,
    labels: np.ndarray | None = None,
    trees: int = 100,
    rounds: int = 20,
) -> Ranking:
    """Select genes by recursive feature elimination (RFE) with a random forest.

    Parameters
    ----------
    data
        A path, an AnnData or `Cells`. None selects the demo data.
    size
        Number of genes. If None, 5% of the genes.
    seed
        Seed of the forests and the pseudo-labels.
    labels
        One class per cell. If None, the result of `pseudo_labels`.
    trees
        Number of trees per round.
    rounds
        Number of elimination rounds. Each removes the same number of genes.

    Returns
    -------
    Ranking
        A gene's score is the index of its last round plus its importance in that round.
    """
    size = size or _count_five_percent(data)
    labels, bins = encode_labels(data, labels, seed), quantize(data.log)
    scores = np.zeros(len(bins))
    for index, count in enumerate(np.unique(np.linspace(size, len(bins), rounds + 1, dtype=int))[::-1]):
        remaining = select_top_genes(data, scores, count).columns
        scores[remaining] = index + compute_gini_importance(bins[remaining], labels, trees, seed + index)
    return select_top_genes(data, scores, size)


@selector
def kbest(
    data: Cells, *, size: int | None = None, seed: int = 0, labels: np.ndarray | None = None
) -> Ranking:
    """Select genes by a one-way analysis of variance, as scikit-learn's `SelectKBest` does.

    Parameters
    ----------
    data
        A path, an AnnData or `Cells`. None selects the demo data.
    size
        Number of genes. If None, 5% of the genes.
    seed
        Seed of the pseudo-labels.
    labels
        One class per cell. If None, the result of `pseudo_labels`.

    Returns
    -------
    Ranking
        Scores are F statistics.
    """
    scores = compute_f_statistics(data.log, encode_labels(data, labels, seed))
    return select_top_genes(data, scores, size or _count_five_percent(data))


def _count_five_percent(cells: Cells) -> int:
    return max(len(cells.genes) // 20, 1)


def _sum_absolute_weights(log: sparse.csr_array, labels: np.ndarray) -> np.ndarray:
    if not labels.any():
        return np.zeros(log.shape[1])
    gram = np.zeros((len(labels), len(labels)))
    for chunk in iterate_gene_chunks(log):
        dense = chunk.toarray()
        gram += dense @ dense.T
    from sklearn.svm import SVC  # Imported late: the default run uses only `kbest` of this module.

    model = SVC(C=0.5, kernel="precomputed").fit(gram, labels)
    # Row j of dual_coef_ belongs to the SVM of a support vector's class against the j-th other class.
    support_rows = np.split(model.support_, model.n_support_.cumsum()[:-1])
    coefficients = np.split(model.dual_coef_, model.n_support_.cumsum()[:-1], axis=1)
    terms = [dual @ log[rows] for dual, rows in zip(coefficients, support_rows, strict=True)]
    pairs = combinations(range(len(terms)), 2)
    return sum((np.abs(terms[a][b - 1] + terms[b][a]) for a, b in pairs), np.zeros(log.shape[1]))

"""The evaluator behind `train`'s estimate, `evaluate`, `compare`, the wrappers and the report."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Self, cast

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import sparse

from ..clustering import build_snn_graph, cluster, find_nearest_neighbors, louvain, nmi
from ..data import Cells
from ..errors import InputError
from ..problem import compute_reference_labels
from ..problem.problem import Problem
from ..problem.sample import CALIBRATION_COLUMNS, CellSample
from ..selectors.matrices import compute_shifted_z_scores, compute_sparse_components
from ..selectors.preprocessing import sample_balanced_rows, select_variable_genes
from ..settings import RewardSettings
from ..settings.reward import get_assay_reward_settings
from ..utils.arrays import use_one_blas_thread
from ..utils.parallel import thread_map
from . import metrics
from .classifiers import (
    Classifier,
    TrainTestSplit,
    check_classifiers,
    create_stratified_folds,
    predict_test_labels,
)
from .cross_validation import CrossValidationResult
from .discriminant import LinearDiscriminant, fit_fold_discriminants

COMPONENT_COUNT, NEIGHBOR_COUNT, LOUVAIN_STARTS = 10, 20, 5
REFERENCE_GENE_COUNT = 2000
"""Variable genes that define the reference neighbors. The values of a larger panel stay sparse."""
MAX_SAMPLE_CELLS = 4000
DRAW_COUNT = 5
LARGE_PANEL_SIZE = 1000
"""A larger panel gets one draw of the assay model, and a randomized PCA before clustering."""
MAX_ASSAY_GENES = 10_000
"""`score_panel` simulates no targeted assay of more genes, such as a whole transcriptome."""
CURVE_POINT_COUNT = 7
ESTIMATE_COLUMNS = (
    "nmi",
    *(f"{name}{bound}" for name in ("accuracy", "macro_f1") for bound in ("", "_low", "_high")),
    "macro_recall",
)


class PanelScores(NamedTuple):
    """All scores of one panel."""

    scores: dict[str, float]
    confusions: dict[str, pd.DataFrame]
    """Test cells by true and predicted type, for each classifier."""
    assay_recall: pd.DataFrame | None
    """`CrossValidationResult.recall`, or None above `MAX_ASSAY_GENES`."""


class _PanelMatrices(NamedTuple):
    """The attributes of a `Problem` that `CellSample` reads, for one panel's genes."""

    genes: pd.DataFrame
    log: np.ndarray | None
    counts: np.ndarray | None
    depth: np.ndarray


class PanelEvaluator:
    """Scores gene panels on one data set. Every panel gets the same cells, folds and seeds.

    A panel is an array of gene indices in any order: columns of `Cells`, or rows of `Problem.genes`.

    Parameters
    ----------
    data
        The cells. `Cells` without labels are scored against consensus pseudo-labels.
    classifiers
        The classifiers that `score_panel` trains.
    seed
        Seed of the pseudo-labels, the splits and the assay model.
    assay
        Settings whose assay model, thinning and normalization define the view for cross-validation.
        By default, those of `train`.
    labels
        A type for each cell of `data`, in place of its own labels. Cells with None or NaN are left out.
    max_split_cells
        Maximum number of cells, drawn at random, in the train/test split. By default, all.

    Attributes
    ----------
    labels
        Each cell's type code, or -1, of shape `(n_cells,)`.
    type_names
        Name of each type code.
    has_true_labels
        False if the types are pseudo-labels.
    """

    def __init__(
        self,
        data: Cells | Problem,
        classifiers: Sequence[Classifier] = ("mlp", "scda"),
        seed: int = 0,
        assay: RewardSettings | None = None,
        *,
        labels: ArrayLike | None = None,
        max_split_cells: int | None = None,
    ) -> None:
        check_classifiers(classifiers)
        self.data, self.classifiers, self.seed = data, classifiers, seed
        self.assay = assay or get_assay_reward_settings(None)
        self.max_split_cells = max_split_cells
        self.labels, self.type_names, self.has_true_labels = _encode_labels(data, labels, seed)
        self._type_sizes = np.bincount(self.labels[self.labels >= 0], minlength=len(self.type_names))
        self._results: dict[bytes, tuple[CrossValidationResult, np.ndarray]] = {}
        if isinstance(data, Cells) and classifiers:
            if np.count_nonzero(self._type_sizes > 1) < 2:
                raise InputError("--labels: all types but one have a single cell, and are too small to split")
            _ = self._reference_neighbors  # Computed once here, not in each thread or worker.

    @classmethod
    def from_problem(cls, problem: Problem, reward: RewardSettings | None = None) -> Self:
        """Create the evaluator of a run, with the problem's populations and seed.

        Parameters
        ----------
        problem
            The prepared problem.
        reward
            The run's reward settings, which define the view.

        Returns
        -------
        An evaluator whose gene indices are rows of `problem.genes`.
        """
        return cls(problem, (), problem.settings.seed, reward)

    @property
    def notes(self) -> list[str]:
        """Sentences that state which cells, labels and view the scores refer to."""
        kind = "known types" if self.has_true_labels else "pseudo-labels (clusters on all genes; no --labels)"
        notes = [f"Scored on {self._type_sizes.sum():,} cells against {len(self.type_names)} {kind}."]
        if singletons := ", ".join(self.type_names[self._type_sizes == 1]):
            notes.append(
                f"Types of one cell are too small to split, so the classifiers leave out: {singletons}."
            )
        notes.append(
            f"The assay_* scores are cross-validated on {len(self.sample_rows):,} cells, with 95% intervals,"
            f" on {self.view}. The other scores use whole-transcriptome normalization."
        )
        return notes

    @property
    def view(self) -> str:
        """A description of the values that cross-validation uses."""
        if self.assay.assay_model:
            calibration = ", calibrated on the pilot" * (CALIBRATION_COLUMNS[0] in self.data.genes)
            return f"counts simulated by the assay model{calibration}"
        thinning = f"counts thinned to {self.assay.thinning:.3g}" if self.assay.thinning < 1 else "counts"
        return f"{thinning} normalized {'within the panel' if self.assay.within_panel else 'over all genes'}"

    @cached_property
    def sample_rows(self) -> np.ndarray:
        """The cells that cross-validation uses. Only the largest types are subsampled."""
        rows = np.flatnonzero((self.labels >= 0) & (self._type_sizes[self.labels] > 1))
        return rows[sample_balanced_rows(self.labels[rows], MAX_SAMPLE_CELLS, self.seed)]

    def get_scaled(self, genes: np.ndarray) -> np.ndarray:
        """Return a panel's z-scores in the first draw of the view.

        Parameters
        ----------
        genes
            Gene indices.

        Returns
        -------
        An array of shape `(len(sample_rows), len(genes))`, with columns in the order of `genes`.
        """
        order = self._sort_by_column(genes)
        return next(self._iter_draws(genes[order]))[:, np.argsort(order)]

    def get_clusters(self, genes: np.ndarray) -> np.ndarray:
        """Return a panel's Seurat clusters in the first draw of the view.

        Parameters
        ----------
        genes
            Gene indices.

        Returns
        -------
        Cluster codes, of shape `(len(sample_rows),)`.
        """
        return self._get_result(genes)[1]

    def cross_validate(self, genes: np.ndarray) -> CrossValidationResult:
        """Cross-validate linear discriminant analysis on a panel, under each draw of the view.

        Parameters
        ----------
        genes
            Gene indices.

        Returns
        -------
        The out-of-fold predictions for `sample_rows`, with their scores and intervals.
        """
        return self._get_result(genes)[0]

    def compute_recall_without_each_gene(
        self, genes: np.ndarray, removable: np.ndarray | None = None
    ) -> np.ndarray:
        """Cross-validate with each gene hidden from the classifier in turn. Normalization is unchanged.

        Parameters
        ----------
        genes
            Gene indices.
        removable
            Those of `genes` to hide. By default, all.

        Returns
        -------
        Recall, of shape `(len(removable), n_types)`, averaged over the same draws as `cross_validate`.
        """
        ordered, labels = genes[self._sort_by_column(genes)], self.labels[self.sample_rows]
        columns = pd.Index(ordered).get_indexer(genes if removable is None else removable)
        membership = (labels[:, None] == np.arange(len(self.type_names))).astype(np.float32)
        hits = [
            sum(
                (model.predict_without_each_gene(scaled[test], columns) == labels[test]) @ membership[test]
                for model, test in self._fit_folds(scaled)
            )
            for scaled in self._iter_draws(ordered)
        ]
        with np.errstate(invalid="ignore"):
            return np.mean(hits, axis=0, dtype=float) / membership.sum(axis=0)

    @use_one_blas_thread()
    def score_panels(self, panels: Mapping[Any, np.ndarray]) -> pd.DataFrame:
        """Cross-validate and cluster several panels under the view.

        Parameters
        ----------
        panels
            Gene indices, by panel name.

        Returns
        -------
        A row for each panel: `genes`, `nmi`, `accuracy` and `macro_f1` with their `_low` and `_high` bounds,
        and `macro_recall`.
        """
        is_large = any(len(genes) > LARGE_PANEL_SIZE for genes in panels.values())  # Bounds the memory.
        rows = thread_map(self._estimate_scores, panels.values(), 1 if is_large else None)
        table = pd.DataFrame(rows, list(panels), ESTIMATE_COLUMNS)
        table.insert(0, "genes", [len(genes) for genes in panels.values()])
        return table

    def compute_size_curve(self, ranked: np.ndarray, size: int, fixed_count: int = 0) -> pd.DataFrame:
        """Score prefixes of a ranking, at geometrically spaced sizes.

        Parameters
        ----------
        ranked
            Gene indices, best first: the panel, then any alternates.
        size
            The panel's size, which is always on the curve.
        fixed_count
            Number of leading genes that every prefix holds.

        Returns
        -------
        The columns of `score_panels`, with a row for each size in ascending order.
        """
        free_count = max(size - fixed_count, 2)
        steps = np.geomspace(max(free_count / 16, 2), free_count, CURVE_POINT_COUNT) + fixed_count
        sizes = np.r_[np.minimum(steps.round(), size), size, (size + len(ranked)) // 2, len(ranked)]
        return self.score_panels(dict(enumerate(ranked[:count] for count in np.unique(sizes.astype(int)))))

    def compute_test_confusion(self, genes: np.ndarray, classifier: Classifier) -> pd.DataFrame:
        """Train a classifier on the log values of 60% of each type, and test it on the rest.

        Parameters
        ----------
        genes
            Gene indices.
        classifier
            A key of `CLASSIFIERS`.

        Returns
        -------
        Test cells by true type (rows) and predicted type (columns).
        """
        rows, split = self._split
        labels, values = self.labels[rows], self._take_log(np.sort(genes))[rows]
        predicted = predict_test_labels(classifier, values, labels, split, self.seed)
        counts = metrics.compute_confusion(labels[split.test], predicted, len(self.type_names))
        types = np.unique(labels[split.train])
        index = pd.Index(self.type_names[types], name="type")
        return pd.DataFrame(counts[np.ix_(types, types)], index, index.rename("predicted"))

    def score_panel(self, genes: np.ndarray) -> PanelScores:
        """Compute every score that `evaluate` reports. The evaluator's data must be `Cells`.

        Parameters
        ----------
        genes
            Gene columns.

        Returns
        -------
        The scores, each classifier's confusion matrix, and each type's recall under the view.
        """
        log = cast(Cells, self.data).log[:, np.sort(genes)]
        neighbors = _find_neighbors(log)
        graph = build_snn_graph(neighbors)
        clusterings = [louvain(graph, seed=self.seed + start) for start in range(LOUVAIN_STARTS)]
        values = log if len(genes) > REFERENCE_GENE_COUNT else log.toarray()
        scores = {
            "genes": len(genes),
            **metrics.compute_clustering_scores(self.labels, clusterings),
            "silhouette": metrics.compute_silhouette(values, clusterings[0], self.seed),
            "neighbourhood": metrics.compute_neighbor_overlap(neighbors, self._reference_neighbors),
        }
        confusions: dict[str, pd.DataFrame] = {}
        for name in self.classifiers:
            confusions[name] = self.compute_test_confusion(genes, name)
            test_scores = metrics.compute_classification_scores(confusions[name].to_numpy())
            scores |= {f"{name}_{key}": value for key, value in test_scores.items()}
        if len(genes) > MAX_ASSAY_GENES:
            return PanelScores(
                scores | {f"assay_{key}": np.nan for key in ESTIMATE_COLUMNS}, confusions, None
            )
        scores |= {f"assay_{key}": value for key, value in self._estimate_scores(genes).items()}
        return PanelScores(scores, confusions, self.cross_validate(genes).recall)

    @cached_property
    def _reference_neighbors(self) -> np.ndarray:
        cells = cast(Cells, self.data)
        return _find_neighbors(cells.log[:, select_variable_genes(cells, REFERENCE_GENE_COUNT)])

    @cached_property
    def _split(self) -> tuple[np.ndarray, TrainTestSplit]:
        """The cells of the train/test split, and its indices into them."""
        rows = np.flatnonzero(self.labels >= 0)
        if self.max_split_cells is not None:
            rows = np.random.default_rng(self.seed).permutation(rows)[: self.max_split_cells]
        return rows, TrainTestSplit.from_labels(self.labels[rows], self.seed)

    @cached_property
    def _folds(self) -> list[TrainTestSplit]:
        return create_stratified_folds(self.labels[self.sample_rows], self.seed)

    @cached_property
    def _type_weights(self) -> np.ndarray:
        sampled = np.bincount(self.labels[self.sample_rows], minlength=len(self.type_names))
        return self._type_sizes / sampled.clip(min=1)

    @cached_property
    def _depth(self) -> np.ndarray:
        if isinstance(self.data, Problem):
            return self.data.depth
        return np.maximum(self.data.counts.sum(axis=1), 1e-9).astype(np.float32)

    @cached_property
    def _problem_samples(self) -> list[CellSample]:
        """Samples that keep each simulated gene, for the next panel that holds it."""
        return self._create_samples(self.data)

    def _create_samples(self, matrices: Any) -> list[CellSample]:
        draw_count = DRAW_COUNT if self.assay.assay_model or self.assay.thinning < 1 else 1
        seeds = range(self.seed * DRAW_COUNT, self.seed * DRAW_COUNT + draw_count)
        return [CellSample(matrices, self.assay, seed, self.sample_rows) for seed in seeds]

    def _estimate_scores(self, genes: np.ndarray) -> dict[str, float]:
        result, clusters = self._get_result(genes)
        scores = result.scores | {"nmi": nmi(clusters, result.labels)}
        return {name: scores[name] for name in ESTIMATE_COLUMNS}

    def _get_result(self, genes: np.ndarray) -> tuple[CrossValidationResult, np.ndarray]:
        """Return a panel's cross-validation and clusters, which are cached."""
        genes = np.asarray(genes, np.intp)[self._sort_by_column(genes)]
        if (key := genes.tobytes()) not in self._results:
            labels = self.labels[self.sample_rows]
            predictions: list[np.ndarray] = []
            for scaled in self._iter_draws(genes):
                if not predictions:
                    clusters = cluster(_reduce_large_panel(scaled), self.seed)
                predictions.append(np.empty_like(labels))
                for model, test in self._fit_folds(scaled):
                    predictions[-1][test] = model.predict(scaled[test])
            fields = self.sample_rows, labels, np.array(predictions), self.type_names, self._type_weights
            self._results[key] = CrossValidationResult(*fields), clusters
        return self._results[key]

    def _fit_folds(self, scaled: np.ndarray) -> Iterator[tuple[LinearDiscriminant, np.ndarray]]:
        models = fit_fold_discriminants(
            scaled, self.labels[self.sample_rows], self._folds, self._type_weights
        )
        return zip(models, (fold.test for fold in self._folds), strict=True)

    def _sort_by_column(self, genes: np.ndarray) -> np.ndarray:
        """Return the input's order of `genes`, so that `Cells` and a `Problem` give identical results."""
        is_problem = isinstance(self.data, Problem)
        return np.argsort(self.data.genes["column"].to_numpy()[genes] if is_problem else genes)

    def _iter_draws(self, genes: np.ndarray) -> Iterator[np.ndarray]:
        """Yield the z-scores of `sample_rows` x `genes` under each draw of the view."""
        if isinstance(self.data, Problem) and self.assay.assay_model:
            samples = self._problem_samples
        else:
            samples, genes = self._create_samples(self._take_matrices(genes)), np.arange(len(genes))
        for sample in samples[: 1 if len(genes) > LARGE_PANEL_SIZE else None]:
            yield np.ascontiguousarray(sample.scaled(genes))

    def _take_matrices(self, genes: np.ndarray) -> _PanelMatrices:
        """Copy only the matrix that the view reads."""
        table = self.data.genes.iloc[genes]
        table = table if isinstance(self.data, Problem) else table.assign(column=genes)
        if self.assay.assay_model or self.assay.within_panel or self.assay.thinning < 1:
            return _PanelMatrices(table, None, self._take_dense("counts", genes), self._depth)
        return _PanelMatrices(table, self._take_dense("log", genes), None, self._depth)

    def _take_dense(self, name: str, genes: np.ndarray) -> np.ndarray:
        """Return `genes` x cells of the data's matrix `name`."""
        matrix = getattr(self.data, name)
        return matrix[genes] if isinstance(self.data, Problem) else matrix[:, genes].T.toarray(order="C")

    def _take_log(self, genes: np.ndarray) -> Any:
        """Return cells x `genes` log values, which stay sparse for a large panel of `Cells`."""
        if isinstance(self.data, Cells) and len(genes) > REFERENCE_GENE_COUNT:
            return self.data.log[:, genes]
        return self._take_dense("log", genes).T


def _encode_labels(
    data: Cells | Problem, labels: ArrayLike | None, seed: int
) -> tuple[np.ndarray, np.ndarray, bool]:
    """Return each cell's type code, the type names, and whether the types are true labels."""
    if labels is None and isinstance(data, Problem):
        return data.labels, data.populations, data.has_true_labels
    if labels is None and data.labels is None:
        codes = compute_reference_labels(cast(Cells, data), seed)
        if not codes.any():
            raise InputError("the cells form one population, so there is nothing to classify; give --labels")
        return codes, np.char.add("cluster ", np.arange(codes.max() + 1).astype(str)), False
    codes, names = pd.factorize(pd.Series(data.labels if labels is None else labels, dtype="str"), sort=True)
    return codes, np.asarray(names, str), True


def _reduce_large_panel(scaled: np.ndarray) -> np.ndarray:
    """Replace a large panel by its leading components; an exact PCA would dominate the run time."""
    if scaled.shape[1] <= LARGE_PANEL_SIZE:
        return scaled
    from sklearn.utils.extmath import randomized_svd

    left, singular_values, _ = randomized_svd(scaled, COMPONENT_COUNT, n_iter=4, random_state=0)
    return left * singular_values


def _find_neighbors(log: sparse.csr_array) -> np.ndarray:
    """Find Seurat's neighbors. Cells are shuffled, or ties would follow the file's order of types."""
    order = np.random.default_rng(0).permutation(log.shape[0]).astype(np.int32)
    points = compute_sparse_components(compute_shifted_z_scores(log)[0], COMPONENT_COUNT)
    return order[find_nearest_neighbors(points[order], NEIGHBOR_COUNT)][np.argsort(order)]

"""Coverage: how well genes linearly predict every population. Unlike NMI, it has a closed form."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import sparse

from ..clustering import compute_principal_components
from ..clustering.jit import kernel
from ..utils.arrays import encode_one_hot

RIDGE = 0.5
"""Penalty in units of a gene's variance. It rewards a second marker, in case the first probe fails."""
COMPONENT_COUNT = 20
COMPONENT_WEIGHT = 0.7


def compute_coverage_targets(
    levels: np.ndarray, adjacency: sparse.csr_array, components: np.ndarray
) -> np.ndarray:
    """Compute the regression targets: cluster indicators smoothed over neighbors, and leading components.

    Parameters
    ----------
    levels
        Reference labels, of shape `(n_levels, n_cells)`.
    adjacency
        The cells' neighbor graph.
    components
        Principal components of all genes, of shape `(n_cells, n_components)`.

    Returns
    -------
    Centered targets of shape `(n_cells, n_targets)`.
    """
    indicators = np.hstack([encode_one_hot(labels).toarray() for labels in levels])
    neighbor_means = adjacency @ indicators / np.maximum(adjacency.sum(axis=1), 1e-9)[:, None]
    # A population's weight is the square root of its size, so rare ones count without dominating.
    populations = (_to_z_scores(indicators + neighbor_means) * indicators.mean(axis=0) ** 0.25).astype(
        np.float32
    )
    populations = _scale_to_unit_variance(
        compute_principal_components(populations, len(np.unique(levels[0])))
    )
    leading = _scale_to_unit_variance(_to_z_scores(components[:, :COMPONENT_COUNT]))
    return np.hstack([populations, COMPONENT_WEIGHT * leading]).astype(np.float32)


@dataclass(frozen=True)
class Regression:
    """The sufficient statistics of a ridge regression on any subset of some genes."""

    gram: np.ndarray
    """Covariance of the genes plus the penalty, of shape `(n_genes, n_genes)`."""
    cross: np.ndarray
    """Covariance of the genes with the targets, of shape `(n_genes, n_targets)`."""
    baseline: float = 0.0
    """The variance that the covariates explain with no gene."""

    @classmethod
    def from_values(
        cls, scaled: np.ndarray, targets: np.ndarray, covariate_count: int = 0, weight: float = 1.0
    ) -> Self:
        """Compute the statistics, with the total variance of `targets` scaled to `weight`.

        The last `covariate_count` columns of `scaled` are in every regression, so they are partialled out.
        """
        scaled, targets = (
            scaled - scaled.mean(axis=0),
            _scale_to_unit_variance(targets - targets.mean(axis=0)),
        )
        gram = (scaled.T @ scaled / len(scaled)).astype(float) + RIDGE * np.eye(scaled.shape[1])
        cross = (scaled.T @ targets / len(scaled)).astype(float) * np.sqrt(weight)
        if not covariate_count:
            return cls(gram, cross)
        genes, covariates = slice(-covariate_count), slice(-covariate_count, None)
        inverse = np.linalg.inv(gram[covariates, covariates])
        projection = gram[genes, covariates] @ inverse
        return cls(
            gram[genes, genes] - projection @ gram[covariates, genes],
            cross[genes] - projection @ cross[covariates],
            float(np.vdot(cross[covariates], inverse @ cross[covariates])),
        )

    def compute_explained_variance(self, genes: np.ndarray) -> float:
        return self.baseline + _compute_explained_variance(self.gram, self.cross, genes.astype(np.uint64))

    def compute_gains(self, genes: np.ndarray) -> np.ndarray:
        inverse_diagonal, coefficients, _, residual_cross, residual_variance = self._fit(genes)
        gains = np.square(residual_cross).sum(axis=1) / residual_variance
        gains[genes] = np.square(coefficients).sum(axis=1) / inverse_diagonal
        return gains

    def compute_swap_gains(self, genes: np.ndarray) -> np.ndarray:
        inverse_diagonal, coefficients, projection, residual_cross, residual_variance = self._fit(genes)
        step = projection / inverse_diagonal[:, None]  # Removing a gene is a rank-one update.
        numerator = np.square(residual_cross).sum(axis=1) + 2 * step * (coefficients @ residual_cross.T)
        numerator += step**2 * np.square(coefficients).sum(axis=1, keepdims=True)
        return numerator / (residual_variance + step * projection)

    def iterate_gains(self, order: list[int], length: int) -> Iterator[np.ndarray]:
        """Yield each gene's gain given `order[:i]`, for i below `length`. The caller extends `order`."""
        cross, variance = self.cross.copy(), self.gram.diagonal().copy()
        factor = np.zeros((length, len(cross)))
        for index in range(length):
            yield np.einsum("ij,ij->i", cross, cross) / variance
            gene, scale = order[index], np.sqrt(variance[order[index]])
            # One more row of the Cholesky factor partials the gene out of all the others.
            factor[index] = (self.gram[gene] - factor[:index, gene] @ factor[:index]) / scale
            cross -= np.outer(factor[index], cross[gene] / scale)
            variance = np.maximum(variance - factor[index] ** 2, RIDGE)

    def _fit(self, genes: np.ndarray) -> tuple[np.ndarray, ...]:
        rows = self.gram[genes]
        inverse = np.linalg.inv(rows[:, genes])
        coefficients, projection = inverse @ self.cross[genes], inverse @ rows
        residual_variance = np.maximum(self.gram.diagonal() - np.einsum("ij,ij->j", projection, rows), RIDGE)
        return (
            inverse.diagonal(),
            coefficients,
            projection,
            self.cross - rows.T @ coefficients,
            residual_variance,
        )


class Coverage:
    """The fraction of the targets' variance that ridge regression on some genes explains.

    Genes are rows of `Problem.genes`. Those of a base panel that is summarized by its components are always
    in the regression: they are ignored in arguments, and results have `gene_count` entries without them.

    Parameters
    ----------
    regressions
        The regression on all cells, and one for each prioritized type or pair. Their values are summed.
    """

    def __init__(self, regressions: Sequence[Regression]) -> None:
        self.regressions, self.gene_count = regressions, len(regressions[0].gram)

    def __call__(self, genes: np.ndarray) -> float:
        """Return the coverage of `genes`, from 0 to 1."""
        return sum(each.compute_explained_variance(self._drop_base(genes)) for each in self.regressions)

    def compute_gains(self, genes: np.ndarray) -> np.ndarray:
        """Return the gain from adding each gene to `genes`, or the loss from removing one of them."""
        return np.sum([each.compute_gains(self._drop_base(genes)) for each in self.regressions], axis=0)

    def compute_swap_gains(self, genes: np.ndarray) -> np.ndarray:
        """Return at `[i, j]` the gain from adding gene `j`, not among `genes`, after removing `genes[i]`."""
        return np.sum([each.compute_swap_gains(self._drop_base(genes)) for each in self.regressions], axis=0)

    def select_forward(self, count: int, fixed: np.ndarray, cost: np.ndarray | float = 1) -> np.ndarray:
        """Select genes greedily, by gain in coverage over cost.

        Parameters
        ----------
        count
            Number of genes to select.
        fixed
            Genes that are in the regression from the start.
        cost
            Each gene's cost. A gene of infinite cost is not selected while others remain.

        Returns
        -------
        The `count` genes in order of selection, without `fixed`.
        """
        order = self._drop_base(fixed).tolist()
        fixed_count = len(order)
        iterators = [each.iterate_gains(order, fixed_count + count) for each in self.regressions]
        for index in range(fixed_count + count):
            gains = sum(map(next, iterators))
            if index >= fixed_count:
                gains = np.where(np.isinf(cost), -0.5, gains / cost)
                gains[order] = -1
                order.append(int(gains.argmax()))
        return np.array(order[fixed_count:], int)

    def _drop_base(self, genes: np.ndarray) -> np.ndarray:
        return genes[genes < self.gene_count]


@kernel
def _compute_explained_variance(gram: np.ndarray, cross: np.ndarray, genes: np.ndarray) -> float:
    """Return `|L^-1 cross[genes]|^2` for `gram[genes, genes] = L L^T`. SciPy's LAPACK would hold the GIL.

    With `cross^T` appended to the matrix as further rows, those rows of its factor are `(L^-1 cross)^T`.
    """
    count, target_count = len(genes), cross.shape[1]
    matrix = np.zeros((count + target_count, count + target_count), np.float32)  # Only its lower triangle.
    for row in range(count):
        source, destination = gram[genes[row]], matrix[row]
        for column in range(row + 1):
            destination[column] = source[genes[column]]
    for target in range(target_count):
        for column in range(count):
            matrix[count + target, column] = cross[genes[column], target]
        matrix[count + target, count + target] = 2  # Above the targets' variance, so the factor exists.
    factor, total = np.linalg.cholesky(matrix), 0.0
    for target in range(target_count):
        for column in range(count):
            total += factor[count + target, column] ** 2
    return total


def _to_z_scores(values: np.ndarray) -> np.ndarray:
    return (values - values.mean(axis=0)) / np.maximum(values.std(axis=0), 1e-6)


def _scale_to_unit_variance(centered: np.ndarray) -> np.ndarray:
    return centered / max(np.sqrt(centered.var(axis=0).sum()), 1e-6)

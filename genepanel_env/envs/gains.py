"""Coverage gains of a growing panel, updated in time proportional to the number of added genes."""

import numpy as np
from scipy.linalg import blas, lapack

from ..problem.coverage import RIDGE, Regression


class IncrementalRegression:
    """A Cholesky factorization of `regression` on a growing set of genes, in float32.

    `Regression.compute_gains` refits from scratch, which would dominate each step of a sequential episode.

    Parameters
    ----------
    regression
        The statistics of all genes.
    capacity
        The maximum number of genes to add.
    """

    def __init__(self, regression: Regression, capacity: int) -> None:
        self.gram, self.genes = regression.gram, np.arange(0)
        self.residual_cross = np.array(regression.cross, np.float32, order="F")
        self.residual_variance = regression.gram.diagonal().astype(np.float32)
        # With gram[genes, genes] = L L^T, the leading rows are L^-1 and L^-1 gram[genes].
        self.inverse_factor = np.zeros((capacity, capacity), np.float32)
        self.whitened_rows = np.empty((capacity, len(self.gram)), np.float32)
        self.coefficients = np.zeros((capacity, regression.cross.shape[1]), np.float32)
        self.inverse_diagonal = np.zeros(capacity, np.float32)

    def add_genes(self, genes: np.ndarray) -> None:
        """Extend the factorization by one block, for `genes` that are not yet in it."""
        if not len(genes):
            return
        start, stop = len(self.genes), len(self.genes) + len(genes)
        rows, inverse_rows = self.whitened_rows[start:stop], self.inverse_factor[start:stop, :stop]
        for row, gene in zip(rows, genes, strict=True):  # Avoids a float64 copy of the block.
            row[:] = self.gram[gene]
        projection = self.whitened_rows[:start, genes].T
        if start:
            rows -= projection @ self.whitened_rows[:start]
        block = lapack.strtri(lapack.spotrf(rows[:, genes], lower=True)[0], lower=True)[0]
        cross = block @ self.residual_cross[genes]
        # In place: `rows = block @ rows` for the triangular `block`, and `residual_cross -= rows.T @ cross`.
        blas.strmm(1, block, rows.T, side=1, lower=True, trans_a=True, overwrite_b=True)
        blas.sgemm(-1, rows.T, cross, 1, self.residual_cross, overwrite_c=True)
        self.residual_variance -= np.einsum("ij,ij->j", rows, rows)

        inverse_rows[:, :start] = -block @ (projection @ self.inverse_factor[:start, :start])
        inverse_rows[:, start:] = block
        self.coefficients[:stop] += inverse_rows.T @ cross
        self.inverse_diagonal[:stop] += np.einsum("ij,ij->j", inverse_rows, inverse_rows)
        self.genes = np.concatenate([self.genes, genes])

    def compute_gains(self) -> np.ndarray:
        """Return the values of `Regression.compute_gains(self.genes)`."""
        gains = np.einsum("ij,ij->i", self.residual_cross, self.residual_cross)
        gains /= np.maximum(self.residual_variance, RIDGE)
        gene_count = len(self.genes)
        coefficients = self.coefficients[:gene_count]
        squared_norms = np.einsum("ij,ij->i", coefficients, coefficients)
        gains[self.genes] = squared_norms / self.inverse_diagonal[:gene_count]
        return gains

"""The RiGPS paper's multilayer perceptron.

It follows scikit-learn's `MLPClassifier`, random stream included, but fuses Adam's update into one pass over
the weights. That pass dominates the run time, most of all on a whole transcriptome.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Self

import numpy as np
from scipy import sparse, special

from ..clustering.jit import kernel, subroutine
from ..utils.arrays import use_one_blas_thread

HIDDEN_SIZES = 256, 64
BATCH_SIZE, EPOCH_COUNT, LEARNING_RATE = 64, 30, 0.01
BETA_1, BETA_2, EPSILON = 0.9, 0.999, 1e-8
MIN_MOMENT = 1e-30
"""Smaller moments are set to zero: those of inactive units decay to subnormal numbers, which are slow."""
MAX_SPARSE_STEPS = 300
"""Sparse input trains for fewer epochs if they would exceed this. On all genes it converges earlier."""


class MultilayerPerceptron:
    """ReLU layers of `HIDDEN_SIZES` units, trained by Adam on the cross-entropy, in float32.

    Parameters
    ----------
    seed
        Seed of the initial weights and of the batch order.
    """

    def __init__(self, seed: int = 0) -> None:
        self.seed = seed

    @use_one_blas_thread()  # On a busy machine, threads make these small products many times slower.
    def fit(self, values: np.ndarray | sparse.csr_array, labels: np.ndarray) -> Self:
        """Fit to `values`, of shape `(n_cells, n_genes)`, and `labels`."""
        self.classes_, codes = np.unique(labels, return_inverse=True)
        rng, is_sparse = np.random.RandomState(self.seed), sparse.issparse(values)
        values = values.astype(np.float32, copy=False)
        # A layer holds its weights, with the bias as the last row, and then Adam's two moments.
        self.layers_ = []
        for inputs, outputs in pairwise([values.shape[1], *HIDDEN_SIZES, len(self.classes_)]):
            bound = np.sqrt(6 / (inputs + outputs))
            self.layers_.append(np.zeros((3, inputs + 1, outputs), np.float32))
            self.layers_[-1][0] = rng.uniform(-bound, bound, (inputs + 1, outputs))
        batch_count = -(-len(codes) // BATCH_SIZE)
        epoch_count = np.clip(MAX_SPARSE_STEPS // batch_count, 1, EPOCH_COUNT) if is_sparse else EPOCH_COUNT
        for step, rows in enumerate(_iter_batches(len(codes), epoch_count, rng), 1):
            step_size = np.float32(LEARNING_RATE * np.sqrt(1 - BETA_2**step) / (1 - BETA_1**step))
            self._train_batch(values[rows].tocsc() if is_sparse else values[rows], codes[rows], step_size)
        return self

    def predict(self, values: np.ndarray | sparse.csr_array) -> np.ndarray:
        """Return each cell's most probable class."""
        return self.classes_[self._compute_activations(values)[-1].argmax(axis=1)]

    def _compute_activations(self, values: np.ndarray | sparse.sparray) -> list:
        """Return the input, each hidden layer's output, and the logits."""
        activations = [values]
        for layer in self.layers_:
            output = activations[-1] @ layer[0, :-1] + layer[0, -1]
            activations.append(output if layer is self.layers_[-1] else np.maximum(output, 0, out=output))
        return activations

    def _train_batch(
        self, values: np.ndarray | sparse.csc_array, codes: np.ndarray, step_size: np.float32
    ) -> None:
        *inputs, logits = self._compute_activations(values)
        delta = special.softmax(logits, axis=1)
        delta[np.arange(len(codes)), codes] -= 1
        delta[np.abs(delta) < np.sqrt(MIN_MOMENT)] = 0
        delta /= len(codes)
        for layer, activation in zip(self.layers_[::-1], inputs[::-1], strict=True):
            previous_delta = None if activation is values else (delta @ layer[0, :-1].T) * (activation > 0)
            if isinstance(activation, np.ndarray):
                _update_rows(layer, 0, activation.T @ delta, step_size)
            else:
                indptr, indices = activation.indptr.astype(np.int64), activation.indices.astype(np.int64)
                _update_sparse_rows(layer, indptr, indices, activation.data, delta, step_size)
            _update_rows(layer, layer.shape[1] - 1, delta.sum(axis=0, keepdims=True), step_size)
            delta = previous_delta


def _iter_batches(cell_count: int, epoch_count: int, rng: np.random.RandomState) -> Iterator[np.ndarray]:
    rows = np.arange(cell_count)
    for _ in range(epoch_count):
        rows = rows[rng.permutation(cell_count)]
        yield from np.split(rows, range(BATCH_SIZE, cell_count, BATCH_SIZE))


@kernel
def _update_rows(layer: np.ndarray, start: int, gradient: np.ndarray, step_size: np.float32) -> None:
    for row in range(len(gradient)):
        _apply_adam(layer, start + row, gradient[row], step_size)


@kernel
def _update_sparse_rows(
    layer: np.ndarray,
    indptr: np.ndarray,
    indices: np.ndarray,
    data: np.ndarray,
    delta: np.ndarray,
    step_size: np.float32,
) -> None:
    """Update each gene's weights from a CSC batch, without storing the dense gradient."""
    gradient = np.empty(delta.shape[1], np.float32)
    for gene in range(len(indptr) - 1):
        gradient[:] = 0
        for entry in range(indptr[gene], indptr[gene + 1]):
            value, cell_delta = data[entry], delta[indices[entry]]
            for unit in range(len(gradient)):
                gradient[unit] += value * cell_delta[unit]
        _apply_adam(layer, gene, gradient, step_size)


@subroutine
def _apply_adam(layer: np.ndarray, row: int, gradient: np.ndarray, step_size: np.float32) -> None:
    weights, means, squares = layer[0, row], layer[1, row], layer[2, row]
    zero, minimum = np.float32(0), np.float32(MIN_MOMENT)
    for unit in range(len(gradient)):
        mean = np.float32(BETA_1) * means[unit] + np.float32(1 - BETA_1) * gradient[unit]
        square = np.float32(BETA_2) * squares[unit] + np.float32(1 - BETA_2) * gradient[unit] * gradient[unit]
        means[unit] = mean if abs(mean) > minimum else zero
        squares[unit] = square if square > minimum else zero
        weights[unit] -= step_size * mean / (np.sqrt(square) + np.float32(EPSILON))

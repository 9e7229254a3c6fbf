"""The assay model: the counts that a targeted assay would report for the cells of a reference."""

import math

import numpy as np

from ..clustering.jit import kernel, subroutine
from ..settings.assay import AssaySettings

MAX_DETECTION_RATE = 0.5
"""A typical gene keeps at most this fraction of a shallow reference's molecules, so each draw differs."""
NORMALIZED_DEPTH = 10_000
"""The minimum total that normalized values are scaled to, since their true depth is unknown."""
DRAW_BLOCK_SIZE = 64
"""Random values are drawn ahead in blocks, so that a mispredicted branch does not wait for a logarithm."""


def simulate_assay(
    counts: np.ndarray,
    depth: np.ndarray,
    settings: AssaySettings,
    seed: int,
    *,
    genes: np.ndarray | None = None,
    cells: np.ndarray | None = None,
    gene_keys: np.ndarray | None = None,
    calibration: np.ndarray | None = None,
    thinning: float = 1.0,
) -> tuple[np.ndarray, np.ndarray]:
    """Simulate one run of a targeted assay.

    Each molecule is detected with a probability that is log-normal across genes. A detected molecule is
    assigned to a random partner of its cell with probability `settings.assay_spillover`. Poisson background
    is added.

    Parameters
    ----------
    counts
        Linear expression values (UMI counts, read counts or normalized), of shape `(n_genes, n_cells)`.
    depth
        Each cell's total over the whole transcriptome, of shape `(n_cells,)`.
    settings
        Parameters of the model.
    seed
        With a gene's key and `cells`, it determines the gene's counts, whichever other genes are simulated.
    genes, cells
        Rows and columns of `counts` to simulate. By default, all.
    gene_keys
        An integer that identifies each row of `counts`. By default, its index.
    calibration
        Each gene's detection rate and background as a pilot measured them, of shape `(n_genes, 2)`. They
        replace the molecules, efficiency and background of `settings`.
    thinning
        A factor on the detection rate of all genes.

    Returns
    -------
    detected
        float32 counts of shape `(len(genes), len(cells))`.
    expected_depth
        The total that each cell would have if the assay targeted every gene, of shape `(len(cells),)`.
    """
    genes = np.arange(len(counts)) if genes is None else genes
    cells = np.arange(len(depth)) if cells is None else cells
    scale = _compute_molecule_scale(depth)
    rate = thinning * min(MAX_DETECTION_RATE, settings.assay_molecules / (scale * float(np.median(depth))))
    if calibration is None:
        rates, backgrounds = np.full(len(genes), rate), np.full(len(genes), float(settings.assay_background))
    else:
        rates, backgrounds = calibration[genes, 0] * (thinning / scale), calibration[genes, 1].copy()
    keys = (genes if gene_keys is None else gene_keys[genes]).astype(np.uint64)
    partners = np.random.default_rng([seed, 2]).permutation(len(cells))
    spillover = float(settings.assay_spillover)
    detected = _draw_counts(
        np.multiply(counts[genes].take(cells, axis=1), scale, dtype=np.float32),
        keys + np.uint64(seed % 2**32 << 32),
        rates,
        backgrounds,
        partners,
        float(settings.assay_efficiency_sd) if calibration is None else 0.0,
        spillover,
    )
    expected_depth = (1 - spillover) * depth[cells]
    expected_depth[partners] += spillover * depth[cells]
    return detected, (rate * scale * expected_depth).astype(np.float32)


def thin_counts(counts: np.ndarray, fraction: float, rng: np.random.Generator) -> np.ndarray:
    """Keep each molecule of `counts` with probability `fraction`. Fractional counts are rounded up first."""
    if fraction == 1:
        return counts
    thinned, is_positive = np.zeros(counts.shape, np.float32), counts > 0
    thinned[is_positive] = rng.binomial(np.ceil(counts[is_positive]).astype(np.int64), fraction)
    return thinned


def normalize_within_panel(counts: np.ndarray) -> np.ndarray:
    """Return log1p of `counts`, of shape `(n_genes, n_cells)`, with each cell scaled to the mean total."""
    totals = counts.sum(axis=0)
    return np.log1p(counts * (totals.mean() / np.maximum(totals, 1e-9)))


def _compute_molecule_scale(depth: np.ndarray) -> float:
    """Molecules for each unit of the input: 1 for counts, and more for values normalized to a low total."""
    is_counts = np.ptp(depth) > 0.01 * depth.max() and np.mean(depth % 1 == 0) > 0.9
    return 1.0 if is_counts else max(1.0, NORMALIZED_DEPTH / float(np.median(depth)))


@subroutine
def _draw_uniform(state: np.uint64) -> tuple[np.uint64, float, float]:
    """One step of SplitMix64: the next state, and two uniform values in (0, 1)."""
    state += np.uint64(0x9E3779B97F4A7C15)
    bits = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    bits ^= bits >> np.uint64(31)
    high, low = np.int64(bits >> np.uint64(32)), np.int64(bits & np.uint64(0xFFFFFFFF))
    return state, float((high + 0.5) / 2**32), float((low + 0.5) / 2**32)


@subroutine
def _fill_draws(state: np.uint64, draws: np.ndarray) -> np.uint64:
    """Fill each row with an exponential and a uniform value, and return the next state."""
    for index in range(len(draws)):
        state, draws[index, 0], draws[index, 1] = _draw_uniform(state)
    for index in range(len(draws)):
        draws[index, 0] = -math.log(draws[index, 0])
    return state


@kernel
def _draw_counts(
    counts: np.ndarray,
    seeds: np.ndarray,
    rates: np.ndarray,
    backgrounds: np.ndarray,
    partners: np.ndarray,
    efficiency_sd: float,
    spillover: float,
) -> np.ndarray:
    """Binomial thinning by geometric gaps along a gene's molecules, which costs only the detected ones."""
    detected, draws = np.zeros(counts.shape, np.float32), np.empty((DRAW_BLOCK_SIZE, 2))
    for gene in range(len(counts)):
        state, first, second = _draw_uniform(seeds[gene])
        normal = math.sqrt(-2 * math.log(first)) * math.cos(2 * math.pi * second)
        probability = min(max(rates[gene] * math.exp(efficiency_sd * normal), 1e-15), 1 - 1e-9)
        mean_gap, row, source = -1 / math.log1p(-probability), detected[gene], counts[gene]
        state, index = _fill_draws(state, draws), 1
        gap = np.floor(draws[0, 0] * mean_gap) + draws[0, 1]  # The offset rounds fractional counts.
        for cell in range(len(row)):
            gap -= source[cell]
            while gap < 0:
                if index == DRAW_BLOCK_SIZE:
                    state, index = _fill_draws(state, draws), 0
                exponential, uniform = draws[np.uint64(index), 0], draws[np.uint64(index), 1]
                row[np.uint64(cell + (partners[cell] - cell) * (uniform < spillover))] += 1
                gap, index = gap + (np.floor(exponential * mean_gap) + 1), index + 1
        position = 0.0
        while backgrounds[gene] > 0:
            if index == DRAW_BLOCK_SIZE:
                state, index = _fill_draws(state, draws), 0
            position, index = position + draws[np.uint64(index), 0] / backgrounds[gene], index + 1
            if position >= len(row):
                break
            row[np.uint64(position)] += 1
    return detected

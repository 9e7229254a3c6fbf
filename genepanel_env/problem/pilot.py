"""A pilot: unlabeled cells of the real assay, which show how well each gene works in it."""

import logging
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import scipy

from ..clustering import standardize
from ..data import Cells, Source, load_cells
from ..errors import InputError
from ..settings import DataSettings, ProblemSettings
from ..utils.arrays import encode_one_hot, relabel_by_size
from .assay import simulate_assay
from .consensus import compute_consensus_levels
from .coverage import compute_coverage_targets
from .embedding import compute_embeddings
from .problem import Pilot

logger = logging.getLogger(__name__)

MIN_SHARED_GENES = 30
MAX_PILOT_CELLS = 6000
MAX_MATCHING_GENES, COMPONENT_COUNT, NEIGHBOR_COUNT = 1000, 30, 15
CONCORDANCE_GENE_COUNT, MIN_CONCORDANCE, TYPICAL_CONCORDANCE = 60, 0.25, 0.55
"""Concordance is the correlation between the pilot's and the reference's gene-gene correlations, over the
pilot's smoothest genes. It is 0.64 to 0.77 for matched tissues, and near 0 for unrelated ones."""
MAX_DISAGREEMENTS = 20


@dataclass(frozen=True)
class PilotData:
    """A pilot's cells, and the genes that it shares with the reference."""

    name: str
    cells: Cells
    reference_columns: np.ndarray
    pilot_columns: np.ndarray


def load_pilot(source: Source, reference: Cells, settings: ProblemSettings) -> PilotData | None:
    """Read `source`, or else `settings.pilot`, and match its genes. Return None if there is no pilot."""
    source = settings.pilot if source is None else source
    if source is None:
        return None
    if not settings.assay_model:
        raise InputError("--pilot calibrates the assay model, so it cannot be used with --no-assay-model")
    name = Path(source).name if isinstance(source, str | PathLike) else "the AnnData"
    data_settings = DataSettings(
        gene_ids=settings.gene_ids, nomenclature=settings.nomenclature, max_cells=MAX_PILOT_CELLS
    )
    try:
        cells = load_cells(source, data_settings, seed=settings.seed)
    except InputError as error:
        hint = "Reading options apply only to DATA, so save the pilot as an .h5ad file of counts"
        raise InputError(f"--pilot: {error}. {hint}") from error
    species = [_get_id_prefix(each.genes) for each in (cells, reference)]
    if all(species) and species[0] != species[1]:
        raise InputError(
            f"--pilot {name} is of another species: its gene IDs start with {species[0]},"
            f" and the reference's with {species[1]}"
        )
    pairs = _match_genes(reference.genes, cells.genes)
    if len(pairs) < MIN_SHARED_GENES:
        raise InputError(
            f"--pilot {name} shares only {len(pairs)} expressed genes with the reference,"
            f" and needs {MIN_SHARED_GENES}."
            " If one has symbols and the other IDs, pass --gene-ids"
        )
    return PilotData(name, cells, pairs["reference"].to_numpy(), pairs["pilot"].to_numpy())


class PilotModel:
    """Matches a pilot's cells to the reference's, and fits the assay model to the genes that they share.

    Parameters
    ----------
    data
        The result of `load_pilot`.
    reference
        The reference's cells.
    depth
        Their totals over all genes.
    levels
        Their populations, of shape `(n_levels, n_cells)`.
    settings
        The seed, and the assay settings.
    """

    def __init__(
        self,
        data: PilotData,
        reference: Cells,
        depth: np.ndarray,
        levels: np.ndarray,
        settings: ProblemSettings,
    ) -> None:
        self.data, self.settings, self.reference_depth = data, settings, depth
        cells = data.cells
        self.depth = np.maximum(cells.counts.sum(axis=1), 1e-9).astype(np.float32)
        self.counts = cells.counts[:, data.pilot_columns].T.toarray(order="C")
        embeddings = compute_embeddings(cells, settings.seed)
        self.smoothness = embeddings.smoothness[data.pilot_columns]

        genes = np.argsort(-self.smoothness, kind="stable")[:MAX_MATCHING_GENES]
        reference_scaled = standardize(reference.log[:, data.reference_columns[genes]].T.toarray(order="C"))
        pilot_scaled = _scale_counts(self.counts[genes], self.depth)
        concordance = _check_concordance(
            reference_scaled[:, :CONCORDANCE_GENE_COUNT],
            pilot_scaled[:, :CONCORDANCE_GENE_COUNT],
            data,
            reference,
        )
        self.neighbors = _find_reference_neighbors(reference_scaled, pilot_scaled)

        adjacency = embeddings.build_adjacency(10)
        votes = encode_one_hot(levels[0]).toarray()[self.neighbors].mean(axis=1)
        labels = (votes + adjacency @ votes / 10).argmax(axis=1)
        self.levels = levels[:, np.unique(levels[0], return_index=True)[1]][:, labels]
        pilot_levels = compute_consensus_levels(cells, embeddings, settings.seed)
        self.subpopulations = pilot_levels[0]
        all_levels = np.array([*map(relabel_by_size, self.levels), *pilot_levels])
        self.targets = compute_coverage_targets(all_levels, adjacency, embeddings.components)

        reference_counts = reference.counts[:, data.reference_columns].T.toarray(order="C")
        self.calibration = self._fit_calibration(reference_counts, levels[0])
        self.summary: dict[str, Any] = {
            "name": data.name,
            "cell_count": len(cells),
            "shared_gene_count": len(self.counts),
            "concordance": round(concordance, 2),
            "disagreements": self._find_disagreements(reference_counts, reference, levels[0]),
        }

    def merge_smoothness(self, smoothness: np.ndarray) -> np.ndarray:
        """Return the reference's `smoothness`, raised for the genes that are smooth in the pilot."""
        merged, columns = smoothness.copy(), self.data.reference_columns
        merged[columns] = np.maximum(merged[columns], self.smoothness)
        return merged

    def build_pilot(
        self, columns: np.ndarray, reference_counts: np.ndarray, previous: Pilot | None
    ) -> tuple[Pilot, np.ndarray]:
        """Return the pilot's cells on the reference's `columns`, whose counts are `reference_counts`.

        A gene that the pilot lacks is simulated in a matched reference cell. `previous` supplies the summary
        of the base panel. The second result is each gene's detection rate and background.
        """
        shared = pd.Index(self.data.reference_columns).get_indexer(columns)
        calibration = np.where(
            shared[:, None] >= 0, self.calibration[shared], self._predict_calibration(reference_counts)
        )
        counts, unmeasured = self.counts[shared], np.flatnonzero(shared < 0)
        rng = np.random.default_rng(self.settings.seed)
        matches = self.neighbors[
            np.arange(len(self.depth)), rng.integers(self.neighbors.shape[1], size=len(self.depth))
        ]
        counts[unmeasured], _ = simulate_assay(
            reference_counts,
            self.reference_depth,
            self.settings,
            self.settings.seed,
            genes=unmeasured,
            cells=matches,
            gene_keys=columns,
            calibration=calibration,
        )
        if previous:
            return replace(previous, counts=counts), calibration
        return Pilot(counts, self.depth, self.levels, self.targets, self.subpopulations), calibration

    def _fit_calibration(self, reference_counts: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Each shared gene's detection rate and background: a regression of its population means."""
        indicators = encode_one_hot(labels)
        means = (
            reference_counts @ indicators / (self.reference_depth @ indicators) * self.reference_depth.mean()
        )
        expected = means[:, self.levels[0]]
        expected = (
            1 - self.settings.assay_spillover
        ) * expected + self.settings.assay_spillover * expected.mean(axis=1, keepdims=True)
        centered = expected - expected.mean(axis=1, keepdims=True)
        slopes = (centered * self.counts).sum(axis=1) / np.maximum(np.square(centered).sum(axis=1), 1e-12)
        mean_expected, mean_count = np.maximum(expected.mean(axis=1), 1e-9), self.counts.mean(axis=1)
        rates = np.clip(slopes, 0, mean_count / mean_expected)
        # Rate and background are identifiable only for a gene that differs between populations.
        variation = centered.std(axis=1) / mean_expected
        self.informative_genes = np.argsort(-variation, kind="stable")[
            : max(MIN_SHARED_GENES, len(variation) // 4)
        ]
        self.log_means = np.log(reference_counts[self.informative_genes].mean(axis=1) + 1e-9)
        return np.c_[rates, np.maximum(mean_count - rates * mean_expected, 0)].astype(float)

    def _predict_calibration(self, reference_counts: np.ndarray) -> np.ndarray:
        """For any gene, the trimmed mean calibration of the informative genes nearest in mean expression."""
        distances = np.abs(np.log(reference_counts.mean(axis=1) + 1e-9)[:, None] - self.log_means)
        nearest = self.informative_genes[np.argsort(distances, axis=1)[:, :MIN_SHARED_GENES]]
        return scipy.stats.trim_mean(self.calibration[nearest], 0.2, axis=1)

    def _find_disagreements(
        self, reference_counts: np.ndarray, reference: Cells, labels: np.ndarray
    ) -> list[dict]:
        """The genes whose variance explained by population differs most between the pilot and the model."""
        settings = replace(self.settings, assay_efficiency_sd=0)
        simulated = simulate_assay(reference_counts, self.reference_depth, settings, settings.seed)
        expected = _compute_explained_variance(_scale_counts(*simulated), labels)
        observed = _compute_explained_variance(_scale_counts(self.counts, self.depth), self.levels[0])
        # The assay may be better or worse than the model for all genes, which is no disagreement.
        expected = np.minimum(
            expected * np.quantile(observed, 0.95) / max(np.quantile(expected, 0.95), 1e-9), 1
        )
        genes = np.flatnonzero(
            np.maximum(expected, observed) > np.maximum(3 * np.minimum(expected, observed), 0.1)
        )
        genes = genes[np.argsort(-np.abs(expected - observed)[genes], kind="stable")[:MAX_DISAGREEMENTS]]
        names = reference.names[self.data.reference_columns]
        return [
            {
                "gene": names[gene],
                "reference_score": round(float(expected[gene]), 3),
                "pilot_score": round(float(observed[gene]), 3),
            }
            for gene in genes
        ]


def _get_id_prefix(genes: pd.DataFrame) -> str:
    """The most common species prefix of the Ensembl IDs, such as ENSMUSG, or "" without IDs."""
    prefixes = genes["id"].str.extract(r"^(ENS[A-Z]*G)\d")[0].dropna()
    return str(prefixes.mode()[0]) if len(prefixes) else ""


def _match_genes(reference: pd.DataFrame, pilot: pd.DataFrame) -> pd.DataFrame:
    """One-to-one pairs of usable `reference` and `pilot` columns: by ID, then by symbol or name."""
    pairs = []
    for key in ("id", "symbol", "name"):
        left, right = (
            pd.DataFrame({"key": genes[key].str.casefold().to_numpy(), side: np.arange(len(genes))})[
                (genes["usable"] & (genes[key] != "")).to_numpy()
            ]
            for genes, side in ((reference, "reference"), (pilot, "pilot"))
        )
        pairs.append(left.merge(right, on="key"))
    return pd.concat(pairs).drop_duplicates("reference").drop_duplicates("pilot")


def _scale_counts(counts: np.ndarray, depth: np.ndarray) -> np.ndarray:
    return standardize(np.log1p(counts * (np.median(depth) / depth)))


def _check_concordance(
    reference_scaled: np.ndarray, pilot_scaled: np.ndarray, data: PilotData, reference: Cells
) -> float:
    """Return how well the two agree on which genes are co-expressed, or raise if they hardly do."""
    upper = np.triu_indices(pilot_scaled.shape[1], 1)
    correlations = [(scaled.T @ scaled)[upper] for scaled in (reference_scaled, pilot_scaled)]
    concordance = float(np.nan_to_num(np.corrcoef(correlations)[0, 1]))
    if concordance < MIN_CONCORDANCE:
        raise InputError(
            f"--pilot {data.name} seems to be of another tissue or species: its gene-gene correlations have a"
            f" correlation of {concordance:.2f} with the reference's, and need {MIN_CONCORDANCE}"
        )
    if concordance < TYPICAL_CONCORDANCE:
        logger.warning(
            f"--pilot {data.name} matches the reference only in part (concordance {concordance:.2f},"
            f" typically above {TYPICAL_CONCORDANCE}). Check that it is of the same tissue and species."
        )
    symbols = (
        reference.genes["symbol"].iloc[data.reference_columns],
        data.cells.genes["symbol"].iloc[data.pilot_columns],
    )
    if abs(symbols[0].str.isupper().mean() - symbols[1].str.isupper().mean()) > 0.8:
        logger.warning(
            f"--pilot {data.name} and the reference differ in the letter case of their symbols,"
            " as human and mouse do. Use a pilot of the same species."
        )
    return concordance


def _find_reference_neighbors(reference_scaled: np.ndarray, pilot_scaled: np.ndarray) -> np.ndarray:
    """Each pilot cell's nearest reference cells, by cosine distance in the reference's components."""
    from sklearn.neighbors import NearestNeighbors  # Imported late: a run without a pilot does not need it.

    axes = np.linalg.eigh(reference_scaled.T @ reference_scaled)[1][:, -COMPONENT_COUNT:]
    search = NearestNeighbors(
        n_neighbors=min(NEIGHBOR_COUNT, len(reference_scaled)), metric="cosine", algorithm="brute"
    )
    return search.fit(reference_scaled @ axes).kneighbors(pilot_scaled @ axes, return_distance=False)


def _compute_explained_variance(scaled: np.ndarray, labels: np.ndarray) -> np.ndarray:
    sums = encode_one_hot(labels).T @ scaled
    return (np.square(sums) / np.maximum(np.bincount(labels), 1)[:, None]).sum(axis=0) / len(labels)

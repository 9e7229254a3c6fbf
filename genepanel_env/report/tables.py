"""A panel and its spares as ranked tables. docs/outputs.md defines every column."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from ..errors import InputError
from ..problem.problem import Problem
from ..problem.reward import Reward, Trial, get_coverage
from ..problem.sample import CellSample
from ..settings import RewardSettings
from ..settings.reward import get_assay_reward_settings
from ..utils.arrays import use_one_blas_thread
from .markers import Markers, get_markers

MIN_SPARE_COUNT = 25
ABLATION_CELL_BUDGET = 150_000
"""Cells scored for `reward_lost`, summed over samples and removed genes."""
MAX_SAMPLE_COUNT, MIN_SAMPLE_CELLS, MAX_SAMPLE_CELLS = 10, 100, 1200
ABLATION_COMPONENT_COUNT = 50
"""A larger panel is reduced once to this many principal components, from which each gene is removed."""


@use_one_blas_thread()
def panel_table(
    problem: Problem,
    panel: np.ndarray | Sequence,
    *,
    probabilities: np.ndarray | None = None,
    reward: RewardSettings | None = None,
) -> pd.DataFrame:
    """Rank a panel's genes so that the first rows make a good smaller panel, and describe each.

    Parameters
    ----------
    problem
        The prepared problem.
    panel
        A mask over the candidates, of shape `(n_candidates,)`, or their names.
    probabilities
        A policy's probability of selecting each candidate, of shape `(n_candidates,)`. Without it, that
        column is empty.
    reward
        The reward that ranks the genes and defines `reward_lost`. By default, that of `train`.

    Returns
    -------
    pandas.DataFrame
        The rows of panel.csv: base genes, then included genes, then the selected ones.
    """
    reward, markers = resolve_reward(problem, reward), get_markers(problem)
    if probabilities is not None and np.shape(probabilities) != (problem.n_candidates,):
        raise InputError(f"probabilities has shape {np.shape(probabilities)}, not ({problem.n_candidates},)")
    ranker = _GeneRanker(problem, reward, get_panel_indices(problem, panel))
    genes = ranker.rank_genes()
    coverage_lost = ranker.coverage.compute_gains(np.r_[ranker.base, genes])[genes]
    reward_lost = _compute_sampled_losses(problem, reward, genes)
    reward_lost += reward.alpha * reward.get_weights(problem.settings.order_size)["coverage"] * coverage_lost
    replacements = problem.genes.reindex(ranker.find_replacements(genes, markers))
    importance = pd.DataFrame(
        {
            "reward_lost": reward_lost.mean(axis=0),
            "reward_lost_error": pd.DataFrame(reward_lost).sem(),
            "coverage_lost": coverage_lost,
            "replacement": replacements["name"].to_numpy(),
            "replacement_id": replacements["id"].to_numpy(),
        }
    )
    rows = np.concatenate([ranker.base, genes])
    table = _describe_genes(problem, markers, rows).join(
        importance.set_axis(importance.index + len(ranker.base))
    )
    fixed_probabilities = np.ones(len(problem.genes) - problem.n_candidates)
    table.insert(
        4, "probability", np.nan if probabilities is None else np.r_[probabilities, fixed_probabilities][rows]
    )
    for column in "replacement", "replacement_id":
        table[column] = table[column].fillna("").astype(str)
    table["highest_in"] = table.pop("highest_in")
    return table


def spare_table(
    problem: Problem, table: pd.DataFrame, *, reward: RewardSettings | None = None
) -> pd.DataFrame:
    """Continue a panel's ranking with the unselected candidates that add most to it.

    Parameters
    ----------
    problem
        The problem that `table` was made from.
    table
        The result of `panel_table`.
    reward
        The reward that ranks the genes. By default, that of `train`.

    Returns
    -------
    pandas.DataFrame
        The rows of spares.csv: half as many as the order has genes, and at least 25.
    """
    ranker = _GeneRanker(problem, resolve_reward(problem, reward), get_table_indices(problem, table))
    spares = ranker.select_spares(max(len(ranker.genes) // 2, MIN_SPARE_COUNT))
    return _describe_genes(problem, get_markers(problem), spares, first_rank=len(table) + 1)


def resolve_reward(problem: Problem, reward: RewardSettings | None) -> RewardSettings:
    """Return `reward`, or the default reward of `train`."""
    return reward or get_assay_reward_settings(problem.settings.order_size)


def get_panel_indices(problem: Problem, panel: np.ndarray | Sequence) -> np.ndarray:
    """Return the rows of `problem.genes` for a mask or names, with the fixed genes."""
    genes = problem.get_gene_indices(problem.to_mask(panel))
    if not len(genes):
        raise InputError("panel selects no genes")
    return genes


def get_table_indices(problem: Problem, table: pd.DataFrame) -> np.ndarray:
    """Return the rows of `problem.genes` for a table. They are matched by position, as names may repeat."""
    genes = pd.Index(problem.genes["column"]).get_indexer(table["position"] - 1)
    if (genes < 0).any():
        raise InputError("table was not made from this problem")
    return genes


def _describe_genes(
    problem: Problem, markers: Markers, genes: np.ndarray, first_rank: int = 1
) -> pd.DataFrame:
    metadata, statistics = problem.genes.iloc[genes], markers.statistics.take_genes(genes)
    top, populations = (
        (np.arange(len(genes)), statistics.top_cluster),
        problem.populations[statistics.top_cluster],
    )
    return pd.DataFrame(
        {
            "rank": first_rank + np.arange(len(genes)),
            "gene": metadata["name"].to_numpy(),
            "symbol": metadata["symbol"].to_numpy(),
            "id": metadata["id"].to_numpy(),
            "marks": np.where(markers.is_specific[genes][top], populations, ""),
            "log2_fold_change": statistics.log2_fold_change[top],
            "detected_in_marked": statistics.detection_rate[top],
            "detected_elsewhere": statistics.compute_rest_mean(statistics.detection_rate)[top],
            "mean_expression": problem.expression[genes] @ statistics.sizes / statistics.sizes.sum(),
            "peak_expression": problem.expression[genes].max(axis=1).astype(float),
            "origin": metadata["origin"].to_numpy(),
            "fixed": metadata["fixed"].to_numpy(),
            "position": metadata["column"].to_numpy() + 1,
            "highest_in": np.where(statistics.mean[top] > 0, populations, ""),
        }
    )


class _GeneRanker:
    """Closed-form changes of the coverage term when a panel's genes are added, removed or swapped.

    Genes are rows of `problem.genes`. `base` holds the base panel's, and `genes` the panel's others.
    """

    def __init__(self, problem: Problem, reward: RewardSettings, panel_genes: np.ndarray) -> None:
        is_base = problem.genes["origin"].to_numpy()[panel_genes] == "base"
        self.problem, self.base, self.genes = problem, panel_genes[is_base], panel_genes[~is_base]
        self.unselected = np.setdiff1d(np.arange(problem.n_candidates), panel_genes)
        self.coverage = get_coverage(problem, reward)

    def rank_genes(self) -> np.ndarray:
        """Order `genes` by forward selection. The included ones lead, as every smaller panel holds them."""
        is_fixed = self.genes >= self.problem.n_candidates
        included = self._select_forward(self.genes[:0], self.genes[is_fixed], int(is_fixed.sum()))
        return np.r_[included, self._select_forward(included, self.genes[~is_fixed], int((~is_fixed).sum()))]

    def select_spares(self, count: int) -> np.ndarray:
        """Continue the forward selection among the candidates that could replace a gene of the panel."""
        choices = self.unselected[self._find_feasible_swaps(self.genes).any(axis=0)]
        return self._select_forward(self.genes, choices, min(count, len(choices)))

    def find_replacements(self, genes: np.ndarray, markers: Markers) -> np.ndarray:
        """Return for each gene the marker of its population that restores most coverage without it, or -1."""
        others, panel_genes = self.unselected, np.r_[genes, self.base]
        if not len(others):
            return np.full(len(genes), -1)
        swap_gains = self.coverage.compute_swap_gains(panel_genes)[: len(genes)]
        restored = (swap_gains - self.coverage.compute_gains(panel_genes))[:, others]
        marks_same_population = markers.is_specific[others][:, markers.statistics.top_cluster[genes]].T
        is_allowed = self._find_feasible_swaps(genes) & marks_same_population
        return np.where(
            is_allowed.any(axis=1), others[np.where(is_allowed, restored, -np.inf).argmax(axis=1)], -1
        )

    def _select_forward(self, selected: np.ndarray, choices: np.ndarray, count: int) -> np.ndarray:
        cost = np.where(np.isin(np.arange(self.coverage.gene_count), choices), 1, np.inf)
        return self.coverage.select_forward(count, np.r_[self.base, selected], cost)

    def _find_feasible_swaps(self, genes: np.ndarray) -> np.ndarray:
        """Return a genes x unselected mask of the single swaps that satisfy the constraints."""
        is_candidate = genes < self.problem.n_candidates
        is_feasible = np.zeros((len(genes), len(self.unselected)), bool)
        is_feasible[is_candidate] = self.problem.constraints.find_feasible_swaps(
            genes[is_candidate], self.unselected
        )
        return is_feasible


def _compute_sampled_losses(problem: Problem, reward: RewardSettings, genes: np.ndarray) -> np.ndarray:
    """Return the samples x genes loss of reward without each gene, coverage and parsimony aside."""
    cell_budget = max(ABLATION_CELL_BUDGET // (len(genes) + 1), MIN_SAMPLE_CELLS)
    max_cells = min(cell_budget, MAX_SAMPLE_CELLS, reward.max_subsample or MAX_SAMPLE_CELLS)
    settings = replace(reward, coverage_weight=0, max_subsample=max_cells)
    sample_count = min(cell_budget // len(CellSample(problem, settings, 0).cells), MAX_SAMPLE_COUNT)
    mask = np.isin(np.arange(problem.n_candidates), genes)
    score_trials, losses = Reward(problem, settings), []
    for seed in np.random.default_rng(problem.settings.seed).integers(2**31, size=sample_count):
        sample = CellSample(problem, settings, int(seed))
        projection = _project_features(Trial(mask, sample).features)
        scores = score_trials([_AblatedTrial(mask, sample, gene, projection) for gene in (-1, *genes)])
        quality = np.array([score["reward"] - (1 - reward.alpha) * score["parsimony"] for score in scores])
        losses.append(quality[0] - quality[1:])
    return np.array(losses)


class _Projection(NamedTuple):
    """A panel's cells x features values, their features x components axes, and the component scores."""

    features: np.ndarray
    axes: np.ndarray
    scores: np.ndarray


def _project_features(features: np.ndarray) -> _Projection | None:
    if features.shape[1] <= ABLATION_COMPONENT_COUNT:
        return None
    axes = np.linalg.eigh(features.T @ features)[1][:, -ABLATION_COMPONENT_COUNT:]
    return _Projection(features, axes, features @ axes)


@dataclass(frozen=True)
class _AblatedTrial(Trial):
    """A panel without `removed_gene`, which may be a fixed gene, or -1 for none."""

    removed_gene: int
    projection: _Projection | None

    @cached_property
    def genes(self) -> np.ndarray:
        genes = self.problem.get_gene_indices(self.panel)
        return genes[genes != self.removed_gene]

    @property
    def features(self) -> np.ndarray:
        if self.projection is None:
            return self.sample.compute_features(self.genes)
        features, axes, scores = self.projection
        column = np.flatnonzero(self.problem.get_gene_indices(self.panel) == self.removed_gene)
        return scores - features[:, column] @ axes[column]

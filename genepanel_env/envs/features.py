"""Observations: one row of features for each candidate gene."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from ..problem.problem import Problem
from ..problem.reward import Reward
from ..utils.arrays import encode_one_hot, use_one_blas_thread
from .gains import IncrementalRegression

STATISTICS = ("mean", "sd", "min", "lower quartile", "median", "upper quartile", "max", "detected")
FEATURES = (*STATISTICS, "in panel", "panel fraction")
EXTENDED_FEATURES = (
    *FEATURES,
    "candidate",
    "specificity",
    "explained variance",
    "peak expression",
    "forward rank",
    "marker rank",
    "mean prior rank",
    "redundancy",
    "gain",
    "relative gain",
    "progress",
)
COLUMNS = {name: index for index, name in enumerate(EXTENDED_FEATURES)}
MAX_CORRELATION_CELLS = 4000


@dataclass
class ObservationCache:
    """Values for the last observed panel of one episode. They are updated while the panel only grows."""

    panel: np.ndarray | None = None
    redundancy: np.ndarray = field(default_factory=lambda: np.zeros(0))
    regressions: list[IncrementalRegression] = field(default_factory=list)


class Observer:
    """Computes `FEATURES` for the candidates of `problem`, padded with zeros to `row_count` rows."""

    names: tuple[str, ...] = FEATURES

    def __init__(self, problem: Problem, row_count: int) -> None:
        self.problem, self.row_count = problem, row_count

    def observe(self, panel: np.ndarray, cache: ObservationCache) -> np.ndarray:
        """Return a new float32 array of shape `(row_count, len(names))`, with values from 0 to 1."""
        observation = self._static_features.copy()
        self._fill_panel_features(observation[: len(panel)], panel, cache)
        return observation

    @cached_property
    def _static_features(self) -> np.ndarray:
        problem, features = self.problem, np.zeros((self.row_count, len(self.names)), np.float32)
        log = problem.log[: problem.n_candidates, problem.search_cells]
        self._fill_static_features(features[: len(log)], log)
        return features

    def _fill_static_features(self, features: np.ndarray, log: np.ndarray) -> None:
        quantiles = np.quantile(log, [0, 0.25, 0.5, 0.75, 1], axis=1)
        levels = np.vstack([log.mean(axis=1), log.std(axis=1), quantiles]) / max(log.max(), 1e-9)
        features[:, : len(STATISTICS)] = np.vstack([levels, (log > 0).mean(axis=1)]).T

    def _fill_panel_features(self, features: np.ndarray, panel: np.ndarray, cache: ObservationCache) -> None:
        features[:, COLUMNS["in panel"]] = panel
        features[:, COLUMNS["panel fraction"]] = np.count_nonzero(panel) / len(panel)


class ExtendedObserver(Observer):
    """Computes `EXTENDED_FEATURES`. `reward` supplies the closed-form gains, which cost no reward call."""

    names = EXTENDED_FEATURES

    def __init__(self, problem: Problem, row_count: int, reward: Reward) -> None:
        super().__init__(problem, row_count)
        self.reward = reward
        self._max_panel_size = problem.constraints.selection_count or problem.n_candidates

    def observe(self, panel: np.ndarray, cache: ObservationCache) -> np.ndarray:
        with use_one_blas_thread():  # On a busy machine, threads make these small products many times slower.
            return super().observe(panel, cache) if panel.any() else self._empty_observation.copy()

    @cached_property
    def _empty_observation(self) -> np.ndarray:
        return super().observe(np.zeros(self.problem.n_candidates, bool), ObservationCache())

    @cached_property
    def _correlations(self) -> np.ndarray:
        """Absolute correlations between candidates. The last row is the maximum over the fixed genes."""
        count, cells = self.problem.n_candidates, self.problem.search_cells
        scaled = self.problem.log[:, cells[:: len(cells) // MAX_CORRELATION_CELLS + 1]]
        scaled -= scaled.mean(axis=1, keepdims=True)
        scaled /= np.linalg.norm(scaled, axis=1, keepdims=True).clip(1e-6)
        correlations = np.abs(scaled @ scaled[:count].T).clip(max=1)
        np.fill_diagonal(correlations, 0)
        return np.vstack([correlations[:count], correlations[count:].max(axis=0, initial=0)])

    def _fill_static_features(self, features: np.ndarray, log: np.ndarray) -> None:
        super()._fill_static_features(features, log)
        problem, count = self.problem, len(log)
        expression = problem.expression[:count]
        peak = expression.max(axis=1)
        prior_ranks = {name: np.zeros(count) for name in problem.priors}
        for name, genes in problem.priors.items():
            prior_ranks[name][genes] = np.linspace(1, 0, len(genes), endpoint=False)
        values = {
            "candidate": 1,
            "specificity": (peak[:, None] - expression).sum(axis=1)
            / np.maximum(peak * (expression.shape[1] - 1), 1e-9),
            "explained variance": _compute_explained_variance(log, problem.labels[problem.search_cells]),
            "peak expression": np.log1p(peak) / np.log1p(10_000),
            "forward rank": prior_ranks.get("forward", 0),
            "marker rank": prior_ranks.get("markers", 0),
            "mean prior rank": sum(prior_ranks.values()) / max(len(prior_ranks), 1),
        }
        for name, value in values.items():
            features[:, COLUMNS[name]] = np.clip(value, 0, 1)

    def _fill_panel_features(self, features: np.ndarray, panel: np.ndarray, cache: ObservationCache) -> None:
        super()._fill_panel_features(features, panel, cache)
        self._update_cache(cache, panel)
        gains = np.clip(
            sum(regression.compute_gains()[: len(panel)] for regression in cache.regressions), 0, 1
        )
        max_gains = np.where(panel, gains[panel].max(initial=1e-12), gains[~panel].max(initial=1e-12))
        features[:, COLUMNS["redundancy"]] = cache.redundancy
        features[:, COLUMNS["gain"]] = gains
        features[:, COLUMNS["relative gain"]] = gains / max_gains
        features[:, COLUMNS["progress"]] = min(np.count_nonzero(panel) / self._max_panel_size, 1)

    def _update_cache(self, cache: ObservationCache, panel: np.ndarray) -> None:
        if cache.panel is None or (cache.panel > panel).any():
            coverage, genes = self.reward.coverage, self.problem.get_gene_indices(panel)
            genes = genes[genes < coverage.gene_count]  # A large base panel is in every regression.
            capacity = len(genes) + max(self._max_panel_size - int(panel.sum()), 0)
            cache.regressions = [IncrementalRegression(each, capacity) for each in coverage.regressions]
            cache.redundancy = self._correlations[np.append(panel, True)].max(axis=0)
        else:
            genes = np.flatnonzero(panel > cache.panel)
            cache.redundancy = np.maximum(cache.redundancy, self._correlations[genes].max(axis=0, initial=0))
        for regression in cache.regressions:
            regression.add_genes(genes)
        cache.panel = panel.copy()


def _compute_explained_variance(log: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the fraction of each gene's variance that lies between populations (eta squared)."""
    centered = log - log.mean(axis=1, keepdims=True)
    between = np.square(centered @ encode_one_hot(labels)) / np.bincount(labels).clip(1)
    return between.sum(axis=1) / np.square(centered).sum(axis=1).clip(1e-6)

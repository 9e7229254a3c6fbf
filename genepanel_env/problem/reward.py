"""The reward of a panel: NMI of its clusters with the reference, further quality terms, and parsimony."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol

import numpy as np

from ..clustering import cluster, cluster_batch, nmi
from ..settings import INITIAL_PANEL_SIZE, RewardSettings, extract_settings
from ..settings.assay import AssaySettings
from ..utils.arrays import use_one_blas_thread
from ..utils.parallel import thread_map
from .coverage import COMPONENT_COUNT, Coverage, Regression
from .discriminant import compute_discriminant
from .problem import Problem
from .sample import CellSample

MIN_PANEL_SIZE = 2
"""A panel with fewer genes has a reward of 0."""
MIN_DEPTH_GENES = 20
"""Normalized by the total of fewer genes, any gene would encode their values, and appear informative."""
COVERAGE_REPLICATES, COVERAGE_CELLS = 4, 6000
"""Coverage concatenates this many runs of the assay model, with this many cells in all."""


@dataclass(frozen=True)
class Trial:
    """One panel on one episode's cells: the argument of a reward function."""

    panel: np.ndarray
    """A mask of shape `(n_candidates,)`."""
    sample: CellSample
    """The episode's cells."""

    @property
    def problem(self) -> Problem:
        """The prepared problem."""
        return self.sample.problem

    @cached_property
    def genes(self) -> np.ndarray:
        """Rows of `problem.genes`, including the fixed genes."""
        return self.problem.get_gene_indices(self.panel)

    @property
    def scaled(self) -> np.ndarray:
        """Z-scores of shape `(n_cells, len(genes))`."""
        return self.sample.scaled(self.genes)

    @property
    def features(self) -> np.ndarray:
        """What is clustered: `scaled`, with a large base panel replaced by its principal components."""
        # Not cached: holding a whole batch's values costs more in page faults than computing them again.
        return self.sample.compute_features(self.genes)

    @property
    def reference(self) -> np.ndarray:
        """The cells' populations, of shape `(n_cells,)`."""
        return self.sample.references[0]

    @property
    def clusters(self) -> np.ndarray:
        """The cells' clusters on the panel, of shape `(n_cells,)`."""
        return cluster(self.features, self.sample.seed)


class BatchReward(Protocol):
    """A reward function of many trials."""

    parts: tuple[str, ...]

    def __call__(self, trials: Sequence[Trial]) -> list[dict[str, float]]:
        """Return, for each trial, its `reward` and each of the `parts`."""


class Reward:
    """The built-in reward, for many panels at once.

    Parameters
    ----------
    problem
        The prepared problem.
    settings
        The weights of the terms.
    threads
        Number of threads. By default, all cores.
    device
        Where panels are clustered.
    """

    def __init__(
        self, problem: Problem, settings: RewardSettings, threads: int | None = None, device: str = "cpu"
    ) -> None:
        self.problem, self.settings, self.threads, self.device = problem, settings, threads, device
        self.weights = {"nmi": 1.0, **settings.get_weights(problem.settings.order_size)}
        if not self.weights["discriminant"]:
            del self.weights["discriminant"]
        self.parts: tuple[str, ...] = (*self.weights, "parsimony")

    def __call__(self, trials: Sequence[Trial]) -> list[dict[str, float]]:
        """Return, for each trial, its `reward` and each of the `parts`."""
        if self.weights["coverage"]:
            _ = self.coverage  # Computed once, before the threads need it.
        for sample in {trial.sample for trial in trials} if self.settings.assay_model else ():
            # Panels share most of their genes, so each is simulated once, beforehand.
            genes = np.unique(np.concatenate([trial.genes for trial in trials if trial.sample is sample]))
            sample.simulate_genes(genes[genes < self.problem.explicit_gene_count], self.threads)
        seeds = [trial.sample.seed for trial in trials]
        with use_one_blas_thread():
            clusters = cluster_batch(
                lambda i: trials[i].features, seeds, threads=self.threads, device=self.device
            )
            return thread_map(lambda i: self.score(trials[i], clusters[i]), range(len(trials)), self.threads)

    @cached_property
    def coverage(self) -> Coverage:
        """The coverage term, which has closed forms for adding, removing and swapping genes."""
        return get_coverage(self.problem, self.settings)

    def compute_gains(self, panel: np.ndarray) -> np.ndarray:
        """Return each candidate's gain in coverage if it is outside the mask `panel`, or else its loss."""
        return self.coverage.compute_gains(self.problem.get_gene_indices(panel))[: len(panel)]

    def score(self, trial: Trial, clusters: np.ndarray) -> dict[str, float]:
        """Return the `reward` and the `parts` of `trial`, given its `clusters`."""
        if len(trial.genes) < MIN_PANEL_SIZE:
            return dict.fromkeys(("reward", *self.parts), 0.0)
        is_reading_a = self.settings.reading == "A"
        partitions = trial.sample.references if is_reading_a else map(_bin_values, trial.scaled.T)
        agreements = [nmi(clusters, partition) for partition in partitions]
        terms = {
            "nmi": sum(agreements) / len(agreements),
            "coverage": self.coverage(trial.genes) if self.weights["coverage"] else 0.0,
        }
        if "discriminant" in self.weights:
            terms["discriminant"] = self._score_discriminant(trial)
        quality = sum(self.weights[name] * value for name, value in terms.items())
        parsimony = compute_parsimony(int(np.count_nonzero(trial.panel)), len(trial.panel), self.settings)
        return {
            "reward": combine_reward_terms(quality, parsimony, self.settings),
            **terms,
            "parsimony": parsimony,
        }

    def _score_discriminant(self, trial: Trial) -> float:
        partitions = [(trial.reference, self.problem.population_weights)]
        if (subpopulations := trial.sample.source.subpopulations) is not None:
            partitions.append((subpopulations[trial.sample.cells], np.ones(subpopulations.max() + 1)))
        return compute_discriminant(trial.features, partitions)


class CustomReward:
    """A user's `function` of a `Trial`, in place of the built-in reward."""

    parts: tuple[str, ...] = ()

    def __init__(self, function: Callable[[Trial], float]) -> None:
        self.function = function

    def __call__(self, trials: Sequence[Trial]) -> list[dict[str, float]]:
        return [{"reward": float(self.function(trial))} for trial in trials]


def get_coverage(problem: Problem, settings: AssaySettings) -> Coverage:
    """Return the coverage term of `problem` under the assay model of `settings`, computing it only once."""
    key = extract_settings(settings, AssaySettings)
    if key not in problem.cache:
        with use_one_blas_thread():
            problem.cache[key] = _build_coverage(problem, RewardSettings(**vars(key)))
    return problem.cache[key]


def _build_coverage(problem: Problem, settings: RewardSettings) -> Coverage:
    samples = _draw_coverage_samples(problem, settings)
    source, cells = samples[0].source, np.concatenate([sample.cells for sample in samples])
    targets, covariate_count = source.targets[cells], source.base_components.shape[1]
    labels = source.references[0, cells]
    contrasts = [signs[labels] for signs in problem.contrasts if np.ptp(signs[labels]) == 2]
    priority = problem.settings.priority_weight if contrasts else 0.0

    # Contrasts keep the total depth: a panel's differs between their sides, and any gene would encode it.
    values = _stack_predictors(samples, None)
    contrast_regressions = [
        _fit_contrast(values, targets, signs, covariate_count, priority / (1 + priority) / len(contrasts))
        for signs in contrasts
    ]
    regression = Regression.from_values(values, targets, covariate_count, 1 / (1 + priority))
    if settings.assay_model:
        # The closed form needs a fixed depth. That of a preliminary panel approximates any good panel's.
        fixed = np.arange(problem.n_candidates, problem.explicit_gene_count)
        count = max(problem.settings.order_size or INITIAL_PANEL_SIZE, MIN_DEPTH_GENES)
        preliminary = Coverage([regression]).select_forward(min(count, problem.n_candidates), fixed)
        del values, regression  # Frees their memory before their replacements are computed.
        values = _stack_predictors(samples, np.concatenate([preliminary, fixed]))
        regression = Regression.from_values(values, targets, covariate_count, 1 / (1 + priority))
    return Coverage([regression, *contrast_regressions])


def _draw_coverage_samples(problem: Problem, settings: RewardSettings) -> list[CellSample]:
    seed, cells = problem.settings.seed, problem.search_cells
    if not settings.assay_model:
        return [CellSample(problem, settings, seed, cells)]
    if problem.pilot:
        return [CellSample(problem, replace(settings, subsample=1, max_subsample=None), seed)]
    count = max(COVERAGE_REPLICATES, min(COVERAGE_CELLS // len(cells), 16))
    shuffled = np.random.default_rng(seed).permutation(cells)
    replicates = np.resize(shuffled, (count, min(len(cells), COVERAGE_CELLS // count)))
    return [CellSample(problem, settings, seed * 16 + i, np.sort(rows)) for i, rows in enumerate(replicates)]


def _stack_predictors(samples: list[CellSample], depth_genes: np.ndarray | None) -> np.ndarray:
    """Return the z-scores of every explicit gene, then any base components, for all cells of `samples`."""
    genes, components = np.arange(samples[0].problem.explicit_gene_count), samples[0].source.base_components
    blocks = thread_map(lambda sample: sample.scale_by_depth(genes, depth_genes), samples)
    values = np.concatenate(blocks) if len(blocks) > 1 else blocks[0]
    if not components.shape[1]:
        return values
    return np.hstack([values, components[np.concatenate([sample.cells for sample in samples])]])


def _fit_contrast(
    values: np.ndarray, targets: np.ndarray, signs: np.ndarray, covariate_count: int, weight: float
) -> Regression:
    """Regress each cell's side of a contrast, its entry of `signs`, on `values`."""
    sides = np.flatnonzero(signs > 0), np.flatnonzero(signs < 0)
    # Both sides get equal weight, however rare one of them is.
    rows = np.concatenate([np.resize(side, max(map(len, sides))) for side in sides])
    # Related types differ weakly in many genes. Adding the side as the leading components predict it
    # reduces the noise in which forward selection would find spurious markers.
    components = np.c_[targets[rows, -COMPONENT_COUNT:], np.ones(len(rows), np.float32)]
    denoised = signs[rows, None] + components @ np.linalg.lstsq(components, signs[rows, None])[0]
    return Regression.from_values(values[rows], denoised, covariate_count, weight)


def compute_parsimony(selected_count: int, candidate_count: int, settings: RewardSettings) -> float:
    """Return the paper's parsimony term, which is 1 for no gene and 0 for all candidates."""
    return float(
        (candidate_count - selected_count) / (candidate_count + settings.parsimony_lambda * selected_count)
    )


def combine_reward_terms(quality: float, parsimony: float, settings: RewardSettings) -> float:
    """Return the reward, the mean of `quality` and `parsimony` weighted by `settings.alpha`."""
    return float(settings.alpha * quality + (1 - settings.alpha) * parsimony)


def _bin_values(values: np.ndarray) -> np.ndarray:
    """0 for the minimum (no counts), then 1 to 3 for the terciles of the other values."""
    is_expressed = values > values.min()
    if not is_expressed.any():
        return np.zeros(len(values), np.int32)
    terciles = np.digitize(values, np.quantile(values[is_expressed], [1 / 3, 2 / 3]))
    return np.where(is_expressed, 1 + terciles, 0).astype(np.int32)

"""Which genes are fixed, which may be selected, and why the others may not."""

import logging
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ..data import find_genes
from ..data.gene_categories import categorize_unsuitable_genes
from ..data.gene_lists import describe_absent_genes, match_genes
from ..errors import InputError
from ..selectors.markers import ClusterStatistics
from ..settings import ProblemSettings

logger = logging.getLogger(__name__)

MIN_UBIQUITOUS_EXPRESSION, MIN_UBIQUITOUS_QUANTILE = 40.0, 0.99
"""Bounds on the lower quartile of a gene's population means: in counts per 10,000, and among all genes."""
MAX_UPPER_QUARTILE_FOLD, MAX_PEAK_FOLD = 3.0, 10.0
"""Bounds on the upper quartile and the maximum of those means, relative to the lower quartile."""
MIN_MARKER_LOG2_FOLD, MIN_MARKER_DETECTION_RATE, MIN_MARKER_Z_SCORE = 1.0, 0.2, 3.5
TOP_MARKER_COUNT = 5
MAX_LISTED_GENES = 10


class FixedGenes(NamedTuple):
    """The genes that every panel contains."""

    included: np.ndarray
    """Columns of the `include` genes that are not in the base panel."""
    base: np.ndarray
    """Columns of the base panel's genes."""
    absent: dict[str, list[str]]
    """The entries of "include" and "base" that the data lacks."""
    absent_ids: dict[str, list[str]]
    """The symbol and ID of each such entry, as far as its list gives them."""

    @property
    def columns(self) -> np.ndarray:
        return np.concatenate([self.included, self.base])

    @property
    def included_count(self) -> int:
        return len(self.included) + len(self.absent["include"])


def find_fixed_genes(genes: pd.DataFrame, settings: ProblemSettings) -> FixedGenes:
    """Match `settings.include` and `settings.base_panel` to `genes` (see `Cells.genes`)."""
    base, included = (
        match_genes(genes, entries, option_name=option_name, nomenclature=settings.nomenclature)
        for entries, option_name in ((settings.base_panel, "--base-panel"), (settings.include, "--include"))
    )
    absent_base = base.absent["name"].tolist()
    if absent_base and not len(base.columns):
        raise InputError(f"--base-panel: {describe_absent_genes(genes, absent_base)}")
    if absent_base:
        logger.warning(
            f"--base-panel: {describe_absent_genes(genes, absent_base)}. The model omits absent genes."
        )
    base_names = {name.casefold() for name in absent_base}
    absent_included = [name for name in included.absent["name"] if name.casefold() not in base_names]
    if absent_included and not settings.allow_absent:
        description = describe_absent_genes(genes, absent_included)
        raise InputError(f"--include: {description}. To order them anyway, pass --allow-absent")
    if absent_included:
        logger.warning(
            f"--include: {describe_absent_genes(genes, absent_included)}. Absent genes are ordered unchecked."
        )
    columns = included.columns[~np.isin(included.columns, base.columns)]
    if len(unexpressed := columns[~genes["usable"].to_numpy()[columns]]):
        logger.warning(
            f"Included, but unexpressed or constant in these cells: {_format_genes(genes, unexpressed)}"
        )
    return FixedGenes(
        columns,
        base.columns,
        {"base": absent_base, "include": absent_included},
        get_absent_ids(base.absent) | get_absent_ids(included.absent),
    )


def get_absent_ids(absent: pd.DataFrame) -> dict[str, list[str]]:
    """Return the symbol and ID of each name in `GeneMatches.absent`."""
    return {name: identifiers for name, *identifiers in absent[["name", "symbol", "id"]].to_numpy().tolist()}


def screen_by_name(genes: pd.DataFrame, fixed: FixedGenes, settings: ProblemSettings) -> np.ndarray:
    """Return, for each gene, the reason why its name or quality excludes it, or "" if it is eligible."""

    def find_pattern_mask(entries: tuple[str, ...], option_name: str) -> np.ndarray:
        columns = find_genes(genes, entries, patterns=True, option_name=option_name, missing="warn")
        return np.isin(np.arange(len(genes)), columns)

    is_excluded = find_pattern_mask(settings.exclude, "--exclude")
    if len(conflicts := fixed.included[is_excluded[fixed.included]]):
        raise InputError(f"--include and --exclude both name {_format_genes(genes, conflicts)}")
    reasons = genes["kind"].to_numpy(object, copy=True)
    reasons[reasons == ""] = categorize_unsuitable_genes(genes)[reasons == ""]
    reasons[np.isin(reasons, settings.allow_categories)] = ""
    if settings.allowed:
        is_allowed = find_pattern_mask(settings.allowed, "--allowed")
        if len(in_category := np.flatnonzero(is_allowed & (reasons != "") & genes["usable"].to_numpy())):
            logger.warning(
                f"In --allowed, but excluded unless --allow-categories names their category"
                f" ({', '.join(sorted(set(reasons[in_category])))}): {_format_genes(genes, in_category)}"
            )
        reasons[~is_allowed] = "--allowed"
    reasons[is_excluded] = "--exclude"
    reasons[~genes["usable"].to_numpy()] = "quality control"
    reasons[fixed.columns] = "fixed"
    return reasons


def screen_by_expression(
    reasons: np.ndarray, expression: np.ndarray, coarse_expression: np.ndarray, settings: ProblemSettings
) -> np.ndarray:
    """Return `reasons` with those that follow from the populations' mean counts per 10,000.

    `expression` and `coarse_expression` have a row for each gene, and a column for each population of the
    finest and the coarsest level.
    """
    peak = expression.max(axis=1)
    is_ubiquitous = find_ubiquitous_genes(coarse_expression) & ("ubiquitous" not in settings.allow_categories)
    conditions = {
        "--min-expression": peak < (settings.min_expression or 0),
        "--max-expression": peak > (np.inf if settings.max_expression is None else settings.max_expression),
        "--max-crowding": peak > (np.inf if settings.max_crowding is None else settings.max_crowding),
        "ubiquitous": is_ubiquitous,
    }
    return np.where(reasons == "", np.select(list(conditions.values()), list(conditions), ""), reasons)


def find_ubiquitous_genes(expression: np.ndarray) -> np.ndarray:
    """Return a mask of the genes that are abundant in most populations, and specific to none."""
    lower, upper, peak = np.quantile(expression, [0.25, 0.75, 1], axis=1)
    threshold = max(np.quantile(lower, MIN_UBIQUITOUS_QUANTILE), MIN_UBIQUITOUS_EXPRESSION)
    return (lower > threshold) & (upper < MAX_UPPER_QUARTILE_FOLD * lower) & (peak < MAX_PEAK_FOLD * lower)


def warn_of_high_expression(
    genes: pd.DataFrame, included: np.ndarray, expression: np.ndarray, max_expression: float | None
) -> None:
    """Log the `included` columns that exceed `max_expression`. They stay in the panel."""
    if max_expression is not None and len(
        above := included[expression[included].max(axis=1) > max_expression]
    ):
        logger.warning(
            f"Included, but above --max-expression {max_expression:g}: {_format_genes(genes, above)}"
        )


def find_marked_populations(statistics: ClusterStatistics) -> np.ndarray:
    """Return, for each gene, the population of which it is a marker, or -1."""
    top = np.arange(len(statistics.mean)), statistics.top_cluster
    is_marker = statistics.log2_fold_change[top] >= MIN_MARKER_LOG2_FOLD
    is_marker &= statistics.detection_rate[top] >= MIN_MARKER_DETECTION_RATE
    is_marker &= statistics.z_scores[top] >= MIN_MARKER_Z_SCORE
    return np.where(is_marker, statistics.top_cluster, -1)


def rank_markers(statistics: ClusterStatistics, marked_population: np.ndarray) -> list[np.ndarray]:
    """Return each population's markers, in order of their difference in mean log expression."""
    differences = statistics.mean - statistics.compute_rest_mean(statistics.mean)
    markers = [np.flatnonzero(marked_population == index) for index in range(len(statistics.sizes))]
    return [
        genes[np.argsort(-differences[genes, index], kind="stable")] for index, genes in enumerate(markers)
    ]


def promote_markers(ranked: np.ndarray, markers: list[np.ndarray], limit: int | None) -> np.ndarray:
    """Reorder the genes `ranked`, so that the first `limit` include each population's top markers among them.

    A rare type's marker can have a low Moran's I, when ambient RNA adds noise to it in all other cells.
    """
    if limit is None or len(ranked) <= limit:
        return ranked
    top = np.concatenate([genes[np.isin(genes, ranked)][:TOP_MARKER_COUNT] for genes in markers])
    ranks, last_rank = np.arange(len(ranked)), max(limit - len(top), 0) - 0.5
    return ranked[np.argsort(np.where(np.isin(ranked, top), ranks.clip(max=last_rank), ranks), kind="stable")]


def summarize_markers(
    markers: list[np.ndarray], names: np.ndarray, populations: np.ndarray, reasons: np.ndarray
) -> dict[str, Any]:
    """Return the `top_markers` of each population over all genes, and the `removed_markers` among them."""
    top = {
        str(population): genes[:TOP_MARKER_COUNT]
        for population, genes in zip(populations, markers, strict=True)
    }
    return {
        "top_markers": {population: names[genes].tolist() for population, genes in top.items()},
        "removed_markers": [
            {"gene": names[gene], "population": population, "reason": str(reasons[gene])}
            for population, genes in top.items()
            for gene in genes
            if reasons[gene] not in ("", "fixed")
        ],
    }


def _format_genes(genes: pd.DataFrame, columns: np.ndarray) -> str:
    remainder = f" and {len(columns) - MAX_LISTED_GENES:,} more" if len(columns) > MAX_LISTED_GENES else ""
    return ", ".join(genes["name"].iloc[columns[:MAX_LISTED_GENES]]) + remainder

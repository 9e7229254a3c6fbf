"""The constraints on a panel: its size, its summed expression, and its markers for each population."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..errors import InputError
from ..settings import ProblemSettings


@dataclass(frozen=True)
class Constraints:
    """Limits on a selection of candidates, net of the fixed genes."""

    selection_count: int | None
    """Number of candidates in a panel, or None if it is not fixed."""
    expression: np.ndarray
    """Mean counts per 10,000, of shape `(n_candidates, n_populations)`."""
    remaining_capacity: np.ndarray
    """For each population, the maximum summed expression of the selected candidates."""
    marked_population: np.ndarray
    """For each candidate, the population of which it is a marker, or -1."""
    required_markers: np.ndarray
    """For each population, the minimum number of its markers among the selected candidates."""

    def allows(self, panel: np.ndarray) -> bool:
        """Return whether a panel satisfies all constraints.

        Parameters
        ----------
        panel
            A mask of shape `(n_candidates,)`.
        """
        if self.selection_count not in (None, np.count_nonzero(panel)) or not self._is_within_capacity(panel):
            return False
        marker_counts = np.bincount(
            self.marked_population[panel] + 1, minlength=len(self.required_markers) + 1
        )
        return bool((marker_counts[1:] >= self.required_markers).all())

    def choose(self, priority: np.ndarray, requested: np.ndarray | None = None) -> np.ndarray:
        """Select the allowed panel that best follows `priority`.

        Parameters
        ----------
        priority
            A score for each candidate, of shape `(n_candidates,)`. Higher scores are selected first.
        requested
            A mask of the same shape. If the size is not fixed, other candidates are selected only as
            required markers.

        Returns
        -------
        A mask of shape `(n_candidates,)`.
        """
        if np.shape(priority) != (len(self.expression),) or np.isnan(priority).any():
            raise InputError(
                f"priority must have a number for each of the {len(self.expression)} candidates, and no NaN"
            )
        order = np.argsort(-np.asarray(priority, float), kind="stable")
        is_kept = np.ones(len(order), bool) if requested is None or self.selection_count else requested[order]
        if self.required_markers.any():
            is_required = np.zeros(len(order), bool)
            for population, count in enumerate(self.required_markers):
                is_required[np.flatnonzero(self.marked_population[order] == population)[:count]] = True
            order = np.concatenate([order[is_required], order[is_kept & ~is_required]])
        else:
            order = order[is_kept]
        panel = np.zeros(len(priority), bool)
        panel[order[: self.selection_count]] = True
        return panel if self._is_within_capacity(panel) else self._choose_within_capacity(order)

    def find_feasible_swaps(self, selected: np.ndarray, others: np.ndarray) -> np.ndarray:
        """Find the single swaps that keep a panel within the constraints.

        Parameters
        ----------
        selected, others
            Indices of the panel's candidates, and of candidates outside it.

        Returns
        -------
        A mask of shape `(len(selected), len(others))`.
        """
        capacity = self.remaining_capacity - self.expression[selected].sum(axis=0)
        is_feasible = np.zeros((len(selected), len(others)), bool)
        for row, gene in enumerate(selected):
            is_feasible[row] = (self.expression[others] <= capacity + self.expression[gene]).all(axis=1)
            population = self.marked_population[gene]
            marker_count = np.sum(self.marked_population[selected] == population)
            if population >= 0 and marker_count <= self.required_markers[population]:
                is_feasible[row] &= self.marked_population[others] == population
        return is_feasible

    @cached_property
    def min_expression_panel(self) -> np.ndarray:
        """Indices of a panel with low crowding, selected greedily. The required markers come first."""
        if not self._has_capacity_limit and not self.required_markers.any():
            return np.arange(self.selection_count or 0)
        total = np.zeros(self.expression.shape[1])
        if self._has_capacity_limit:
            total = self.remaining_capacity.max() - self.remaining_capacity
        order: list[int] = []
        for population in self._slot_populations:
            crowding = np.square(np.square(total + self.expression)).sum(axis=1)
            crowding[order] = np.inf
            if population >= 0:
                crowding[self.marked_population != population] = np.inf
            order.append(int(crowding.argmin()))
            total = total + self.expression[order[-1]]
        return np.array(order, int)

    @cached_property
    def _slot_populations(self) -> list[int]:
        """For each gene that a panel must have, the population that it must mark, or -1 for any."""
        slots = np.repeat(np.arange(len(self.required_markers)), self.required_markers).tolist()
        return slots + [-1] * ((self.selection_count or 0) - len(slots))

    @cached_property
    def _has_capacity_limit(self) -> bool:
        return bool(np.isfinite(self.remaining_capacity).any())

    def _is_within_capacity(self, panel: np.ndarray) -> bool:
        return not self._has_capacity_limit or bool(
            (self.expression[panel].sum(axis=0) <= self.remaining_capacity).all()
        )

    def _choose_within_capacity(self, order: np.ndarray) -> np.ndarray:
        """Start from `min_expression_panel` as placeholders, and let each gene replace one if it fits."""
        panel = np.zeros(len(self.expression), bool)
        placeholders: dict[int, list[int]] = {}
        for population, gene in zip(self._slot_populations, self.min_expression_panel.tolist(), strict=True):
            placeholders.setdefault(population, []).append(gene)
        total = self.expression[self.min_expression_panel].sum(axis=0)
        for gene in order.tolist():
            marker_slots, free_slots = (
                placeholders.get(key, []) for key in (self.marked_population[gene], -1)
            )
            if gene in marker_slots or gene in free_slots:
                (marker_slots if gene in marker_slots else free_slots).remove(gene)
                panel[gene] = True
            elif (slots := marker_slots or free_slots) or self.selection_count is None:
                new_total = total + self.expression[gene] - self.expression[slots[-1:]].sum(axis=0)
                if (new_total <= self.remaining_capacity).all():
                    panel[gene], total, slots[-1:] = True, new_total, []
        panel[[gene for slots in placeholders.values() for gene in slots]] = True
        return panel


def build_constraints(
    expression: np.ndarray,
    marked_population: np.ndarray,
    candidate_count: int,
    included_count: int,
    settings: ProblemSettings,
) -> Constraints:
    """Build the constraints, and raise `InputError` if no panel was found that satisfies them.

    Parameters
    ----------
    expression
        Mean counts per 10,000, of shape `(n_genes, n_populations)`: the candidates, then the fixed genes.
    marked_population
        For each gene, the population of which it is a marker, or -1.
    candidate_count
        Number of candidates.
    included_count
        Number of fixed genes that count towards `settings.order_size`.
    settings
        The limits. A population with fewer than `min_markers` markers requires all that it has.
    """
    check_gene_counts(candidate_count, included_count, settings)
    candidates, fixed = np.split(expression, [candidate_count])
    available_markers, fixed_markers = (
        np.bincount(marked + 1, minlength=expression.shape[1] + 1)[1:]
        for marked in np.split(marked_population, [candidate_count])
    )
    max_crowding = np.inf if settings.max_crowding is None else settings.max_crowding
    constraints = Constraints(
        selection_count=None if settings.order_size is None else settings.order_size - included_count,
        expression=candidates.astype(float),
        remaining_capacity=max_crowding - fixed.sum(axis=0, dtype=float),
        marked_population=marked_population[:candidate_count],
        required_markers=np.clip(settings.min_markers - fixed_markers, 0, available_markers),
    )
    if (marker_count := constraints.required_markers.sum()) > (constraints.selection_count or np.inf):
        raise InputError(
            f"--min-markers ({settings.min_markers}) needs {marker_count} genes for {expression.shape[1]}"
            f" populations, but {_format_size(settings)} leaves {constraints.selection_count} to select"
        )
    lowest = candidates[constraints.min_expression_panel].sum(axis=0, dtype=float) + fixed.sum(
        axis=0, dtype=float
    )
    if lowest.max() > max_crowding:
        raise InputError(
            f"--max-crowding ({max_crowding:g}) cannot be satisfied: the least crowded panel that was found"
            f" sums to {lowest.max():.4g} counts per 10,000 in one population"
        )
    return constraints


def check_gene_counts(eligible_count: int, included_count: int, settings: ProblemSettings) -> None:
    """Raise `InputError` unless the panel has at least one gene to select, and enough to select from."""
    size = settings.order_size
    if size is not None and size <= included_count:
        raise InputError(
            f"{_format_size(settings)} must be greater than the number of --include genes ({included_count})"
        )
    if eligible_count + included_count < (size or included_count + 1):
        raise InputError(
            f"too few genes for {'a panel' if size is None else _format_size(settings)}:"
            f" only {eligible_count + included_count} pass quality control and the constraints"
        )


def _format_size(settings: ProblemSettings) -> str:
    return f"{'--add' if settings.base_panel else '--size'} ({settings.order_size})"

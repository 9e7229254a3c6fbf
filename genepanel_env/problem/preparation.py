"""From a user's data to a `Problem`."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from ..clustering import compile_kernels, compute_principal_components
from ..data import Cells, Source, find_genes, load_cells
from ..data.gene_lists import describe_absent_genes, match_genes
from ..errors import InputError
from ..selectors.markers import ClusterStatistics
from ..settings import ProblemSettings, RewardSettings, extract_settings
from ..settings.assay import AssaySettings
from ..settings.validation import to_string_tuple
from ..utils.parallel import thread_map
from .candidates import CandidateInputs, select_candidates
from .constraints import build_constraints, check_gene_counts
from .coverage import compute_coverage_targets
from .eligibility import (
    find_fixed_genes,
    find_marked_populations,
    get_absent_ids,
    promote_markers,
    rank_markers,
    screen_by_expression,
    screen_by_name,
    summarize_markers,
    warn_of_high_expression,
)
from .embedding import compute_embeddings
from .pilot import PilotModel, load_pilot
from .populations import build_contrasts, compute_population_means, find_populations
from .problem import Problem
from .reward import get_coverage
from .sample import CALIBRATION_COLUMNS, CellSample
from .structure import detect_structure

logger = logging.getLogger(__name__)

MAX_HELD_OUT_CELLS = 1000
BASE_COMPONENT_COUNT = 64
"""The reward replaces a base panel with more genes than this by as many principal components."""
MAX_BASE_SUMMARY_GENES = 1500
"""Those components are of the base panel's smoothest genes. The others add only noise."""
GENE_COLUMNS = ["name", "symbol", "id", "mean_count", "detected"]


def prepare(
    data: Source = None, settings: ProblemSettings | None = None, *, pilot: Source = None, **options: Any
) -> Problem:
    """Prepare the reference, the constraints and the candidates of a search.

    Parameters
    ----------
    data
        A path, several paths or an AnnData. If None, the demo data.
    settings
        A `ProblemSettings`, or settings that extend it.
    pilot
        Unlabeled cells of the real assay, as a path or an AnnData, in place of `settings.pilot`.
    **options
        Fields of `ProblemSettings`, which override those of `settings`.

    Returns
    -------
    The problem. The same data and settings give the same one, with any number of threads.
    """
    settings = replace(extract_settings(settings or ProblemSettings(), ProblemSettings), **options)
    if isinstance(pilot, str | PathLike):
        settings = replace(settings, pilot=str(pilot))
    return _prepare(load_cells(data, settings, seed=settings.seed), settings, pilot, {})


def prepare_for_panels(
    data: Source,
    panels: Mapping[str, str | PathLike | Sequence[str]],
    settings: ProblemSettings | None = None,
) -> tuple[Problem, dict[str, np.ndarray]]:
    """Prepare a problem in which every gene of some given lists is a candidate, whatever the constraints.

    Parameters
    ----------
    data
        A path, several paths or an AnnData. If None, the demo data.
    panels
        Gene lists by name: each a file, or names, symbols or IDs.
    settings
        As for `prepare`. The size is ignored, and genes that the data lacks need `allow_absent`.

    Returns
    -------
    problem
        The problem. `summary["absent_genes"]["panels"]` has each list's absent genes.
    masks
        Each list as a mask of shape `(n_candidates,)`. Fixed genes are not candidates.
    """
    settings = replace(extract_settings(settings or ProblemSettings(), ProblemSettings), size=None, add=None)
    cells = load_cells(data, settings, seed=settings.seed)
    columns, absent = {}, {}
    absent_ids: dict[str, list[str]] = {}
    for name, entries in panels.items():
        matches = match_genes(
            cells.genes, to_string_tuple(entries), option_name="--panel", nomenclature=settings.nomenclature
        )
        columns[name], absent[name] = matches.columns, matches.absent["name"].tolist()
        absent_ids |= get_absent_ids(matches.absent)
        if not len(matches.columns) or (absent[name] and not settings.allow_absent):
            hint = ". To keep them in the order, pass --allow-absent" if len(matches.columns) else ""
            raise InputError(f"--panel {name}: {describe_absent_genes(cells.genes, absent[name])}{hint}")
        if absent[name]:
            logger.warning(
                f"--panel {name}: {describe_absent_genes(cells.genes, absent[name])}."
                " Absent genes are ordered unchecked."
            )
    problem = _prepare(cells, settings, None, {"list": np.concatenate([np.arange(0), *columns.values()])})
    problem.summary["absent_genes"]["panels"] = absent
    problem.summary["absent_gene_ids"] |= absent_ids
    candidates = problem.genes["column"].to_numpy()[: problem.n_candidates]
    return problem, {name: np.isin(candidates, listed) for name, listed in columns.items()}


@threadpool_limits.wrap(1)  # Threaded sums round differently, and the seed alone must determine the result.
def _prepare(
    cells: Cells, settings: ProblemSettings, pilot_source: Source, required: dict[str, np.ndarray]
) -> Problem:
    # Checks that need no populations come first, so that invalid settings fail quickly.
    fixed = find_fixed_genes(cells.genes, settings)
    reasons = screen_by_name(cells.genes, fixed, settings)
    check_gene_counts(int(np.sum(reasons == "")), fixed.included_count, settings)
    user_priors = _read_user_priors(cells, settings)
    _check_user_priors(user_priors, reasons)
    pilot_data = load_pilot(pilot_source, cells, settings)

    compile_kernels()
    stages: list[Callable[[Cells, int], Any]] = [compute_embeddings, detect_structure]
    embeddings, structure = thread_map(lambda stage: stage(cells, settings.seed), stages)
    populations, adjacency = find_populations(cells, embeddings, settings), embeddings.build_adjacency(10)
    contrasts, labels = build_contrasts(populations, adjacency, settings), populations.levels[0]
    depth = np.maximum(cells.counts.sum(axis=1), 1e-9).astype(np.float32)
    expression, coarse_expression = (
        compute_population_means(cells, depth, populations.levels[i]) for i in (0, -1)
    )
    warn_of_high_expression(cells.genes, fixed.included, expression, settings.max_expression)
    reasons = screen_by_expression(reasons, expression, coarse_expression, settings)
    _check_user_priors(user_priors, reasons)

    statistics = ClusterStatistics.from_matrix(cells.log, labels)
    marked_population = find_marked_populations(statistics)
    markers = rank_markers(statistics, marked_population)
    pilot = PilotModel(pilot_data, cells, depth, populations.levels, settings) if pilot_data else None
    screening_scores = (
        embeddings.smoothness if pilot is None else pilot.merge_smoothness(embeddings.smoothness)
    )
    ranked = np.argsort(-screening_scores, kind="stable")
    eligible = promote_markers(ranked[reasons[ranked] == ""], markers, settings.max_screened_genes)
    order = np.concatenate([eligible, fixed.columns])
    constraints = build_constraints(
        expression[order], marked_population[order], len(eligible), fixed.included_count, settings
    )
    required = {origin: np.setdiff1d(columns, fixed.columns) for origin, columns in required.items()}
    if settings.min_markers:
        required["min_markers"] = _select_marker_candidates(
            markers, reasons, populations.names[0], settings.min_markers
        )

    # A problem with every per-cell field, to which `attach_genes` adds any genes.
    template = Problem(
        settings=settings,
        genes=cells.genes[:0],
        log=np.zeros((0, len(cells))),
        counts=np.zeros((0, len(cells))),
        depth=depth,
        expression=expression[:0],
        references=populations.levels,
        populations=populations.names[0],
        targets=compute_coverage_targets(populations.levels, adjacency, embeddings.components),
        embedding=embeddings.components,
        held_out=_select_held_out_cells(labels, settings),
        rows=np.arange(len(cells)) if cells.rows is None else cells.rows,
        priors={},
        summary=cells.summary
        | summarize_markers(markers, cells.names, populations.names[0], reasons)
        | {"structure": structure, "absent_genes": fixed.absent, "absent_gene_ids": fixed.absent_ids}
        | ({"pilot": pilot.summary} if pilot else {}),
        batch=cells.batch,
        subpopulations=populations.subpopulations,
        contrasts=contrasts,
    )

    attach_genes = _GeneSource(cells, fixed.included, expression, marked_population, pilot).attach_genes
    explicit_base = fixed.base
    if len(fixed.base) > BASE_COMPONENT_COUNT:
        smoothest = ranked[np.isin(ranked, fixed.base)][:MAX_BASE_SUMMARY_GENES]
        template = _summarize_base_panel(
            attach_genes(template, np.arange(0), [], smoothest), expression[fixed.base]
        )
        explicit_base = np.arange(0)

    search_cells = template.search_cells
    inputs = CandidateInputs(
        cells=cells.take_cells(search_cells),
        labels=labels[search_cells],
        eligible=eligible,
        constraints=constraints,
        user_priors=user_priors,
        required=required,
        build_coverage=lambda genes: get_coverage(
            attach_genes(template, genes, [""] * len(genes), explicit_base), settings
        ),
    )
    candidates = select_candidates(inputs, settings)
    logger.info(
        f"Populations found: {len(template.populations)}. Candidate genes: {len(candidates.columns):,}"
    )
    problem = attach_genes(template, candidates.columns, candidates.origins, fixed.base)
    return replace(
        problem,
        priors=candidates.priors,
        summary=problem.summary | {"voter_weights": candidates.method_weights},
    )


@dataclass(frozen=True)
class _GeneSource:
    """The per-gene fields of a problem, for every column of `cells`."""

    cells: Cells
    included: np.ndarray
    expression: np.ndarray
    marked_population: np.ndarray
    pilot: PilotModel | None

    def attach_genes(
        self, problem: Problem, candidates: np.ndarray, origins: list[str], base: np.ndarray
    ) -> Problem:
        """Return `problem` with the columns `candidates`, the included ones and `base` as its genes."""
        cells, columns = self.cells, np.concatenate([candidates, self.included, base])
        genes = cells.genes.iloc[columns][GENE_COLUMNS].reset_index(drop=True)
        genes = genes.assign(
            column=columns,
            origin=origins + ["include"] * len(self.included) + ["base"] * len(base),
            fixed=np.arange(len(columns)) >= len(candidates),
            marked_population=self.marked_population[columns],
        )
        log, counts = (values[:, columns].T.toarray(order="C") for values in (cells.log, cells.counts))
        pilot = None
        if self.pilot:
            pilot, genes[CALIBRATION_COLUMNS] = self.pilot.build_pilot(columns, counts, problem.pilot)
        expression = self.expression[columns]
        return replace(problem, genes=genes, log=log, counts=counts, expression=expression, pilot=pilot)


def _summarize_base_panel(problem: Problem, base_expression: np.ndarray) -> Problem:
    """Return `problem` with the components and totals of its base genes, from one run of the assay model."""
    settings = RewardSettings(
        **vars(extract_settings(problem.settings, AssaySettings)), subsample=1, max_subsample=None
    )
    genes = np.flatnonzero(problem.genes["origin"] == "base")
    # The genes that are not summarized still count towards a cell's total.
    total_factor = base_expression.sum() / max(problem.expression[genes].sum(), 1e-9)

    def summarize(cells: np.ndarray | None) -> dict[str, Any]:
        sample = CellSample(problem, settings, problem.settings.seed, cells)
        return {
            "base_components": compute_principal_components(sample.scaled(genes), BASE_COMPONENT_COUNT),
            "base_totals": (total_factor * sample.get_counts(genes)[genes].sum(axis=0)).astype(np.float32),
        }

    pilot = problem.pilot and replace(problem.pilot, **summarize(None))
    return replace(problem, pilot=pilot, **summarize(np.arange(len(problem.depth))))


def _read_user_priors(cells: Cells, settings: ProblemSettings) -> dict[str, np.ndarray]:
    return {
        f"prior {number} ({Path(file).name})": find_genes(
            cells.genes, [file], option_name="--prior", missing="warn"
        )
        for number, file in enumerate(settings.prior, 1)
    }


def _check_user_priors(priors: dict[str, np.ndarray], reasons: np.ndarray) -> None:
    for name, columns in priors.items():
        if not np.any(reasons[columns] == ""):
            raise InputError(f"--prior: no gene of {name} passes quality control and the constraints")


def _select_marker_candidates(
    markers: list[np.ndarray], reasons: np.ndarray, names: np.ndarray, min_markers: int
) -> np.ndarray:
    """Each population's top eligible markers, three times as many as it requires."""
    counts = [np.isin(reasons[genes], ["", "fixed"]).sum() for genes in markers]
    if lacking := [
        f"{name} ({count})" for name, count in zip(names, counts, strict=True) if count < min_markers
    ]:
        logger.warning(
            f"--min-markers ({min_markers}) is lowered to the number of eligible genes that are highest in a"
            " population and mark it, for:"
            f" {', '.join(lacking)}"
        )
    return np.concatenate([genes[reasons[genes] == ""][: 3 * min_markers] for genes in markers])


def _select_held_out_cells(labels: np.ndarray, settings: ProblemSettings) -> np.ndarray:
    """The same fraction of every population, rounded down, so that the rarest keep all their cells."""
    rng, fraction = (
        np.random.default_rng(settings.seed),
        min(settings.holdout, MAX_HELD_OUT_CELLS / len(labels)),
    )
    held_out = np.zeros(len(labels), bool)
    for population in range(labels.max() + 1):
        members = np.flatnonzero(labels == population)
        held_out[rng.choice(members, int(fraction * len(members)), replace=False)] = True
    return held_out

"""`compare`: run several selection methods at one panel size, and score their panels."""

import logging
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral
from threading import Lock
from typing import NamedTuple

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits
from tqdm import tqdm

from .. import selectors
from ..data import Cells, DataSettings, Source, find_genes, load_cells
from ..errors import InputError
from ..settings import RewardSettings
from ..utils.parallel import open_job_mapper, thread_map
from .classifiers import Classifier, check_classifiers
from .evaluator import PanelEvaluator, PanelScores
from .loading import load_labeled_cells
from .panels import Evaluation
from .tables import format_table

logger = logging.getLogger(__name__)

Method = Callable[..., Sequence[str]]
"""Called as `method(cells, size=size, seed=seed)`, like every selector. Returns gene names."""

ALL_GENES = "all_genes"
BASELINES = (
    "cell_ranger",
    "seurat_v3",
    "pearson_residuals",
    "hrg",
    "gene_basis",
    "cellbrf",
    "gpsfish",
    "scgist",
    "random_genes",
    ALL_GENES,
)
"""The default `methods` of `compare`."""
METHOD_NAMES = (*BASELINES, "cluster_markers", "random_forest", "svm", "rfe", "kbest")
PSEUDO_LABEL_METHODS = ("gpsfish", "scgist", "random_forest", "svm", "rfe", "kbest")
"""These default to `selectors.pseudo_labels`, which is computed once for all of them."""
SLOW_METHODS = ("cellbrf", "random_forest", "rfe", "scgist", "gene_basis", ALL_GENES)
"""These start first, so that no core is idle at the end."""


@dataclass(frozen=True, repr=False)
class Comparison(Evaluation):
    """An `Evaluation` of each method's panel. The last column of `scores` is the selection time, `seconds`.

    Attributes
    ----------
    panels
        Each method's genes, best first.
    failures
        The error message of each method that returned no valid panel.
    """

    panels: dict[str, list[str]]
    failures: dict[str, str]

    @property
    def overlaps(self) -> pd.DataFrame:
        """The number of genes that each pair of panels shares."""
        sets = {name: set(genes) for name, genes in self.panels.items()}
        counts = {name: [len(genes & other) for other in sets.values()] for name, genes in sets.items()}
        return pd.DataFrame(counts, pd.Index(list(sets), name="method"))

    def get_tables(self) -> dict[str, pd.DataFrame]:
        """Return the tables that `save` writes, by file name."""
        panels = pd.DataFrame(self.panels).rename(index=lambda row: row + 1).rename_axis("rank")
        return super().get_tables() | {"overlaps": self.overlaps, "panels": panels}

    def __repr__(self) -> str:
        summary = self.scores.filter(regex="^(?!.*(balanced|micro|_low|_high|_recall))")
        return "\n\n".join(
            ["\n".join(self.notes), format_table(summary), "Genes shared:\n" + format_table(self.overlaps)]
        )


class _Job(NamedTuple):
    name: str
    select_columns: Callable[[], np.ndarray]


class _Selection(NamedTuple):
    columns: np.ndarray
    seconds: float


class _MethodResult(NamedTuple):
    columns: np.ndarray
    scores: PanelScores


def compare(
    data: Source,
    size: int,
    *,
    extra: Mapping[str, Method] | None = None,
    methods: Sequence[str] = BASELINES,
    labels: str | None = None,
    classifiers: Sequence[Classifier] = ("mlp", "scda"),
    assay: RewardSettings | None = None,
    settings: DataSettings | None = None,
    seed: int = 0,
) -> Comparison:
    """Select `size` genes with each method at its published settings, and evaluate all panels.

    A method that fails is listed in `failures`, and does not stop the others.

    Parameters
    ----------
    data
        A path, several paths or an AnnData. None selects the demo data.
    size
        Number of genes per panel.
    extra
        Further methods by name, each called as `method(cells, size=size, seed=seed)` and returning gene
        names. They run one at a time in the calling thread, so they need not be thread-safe.
    methods
        Names of selectors, or "all_genes". They run in parallel threads.
    labels
        The per-cell column of known types. It is used only for scoring: no method receives it.
    classifiers
        Classifiers to train on each panel, as in `evaluate`.
    assay
        Settings that define the view of the `assay_*` scores, as in `evaluate`.
    settings
        How to read and filter `data`. With `settings.scheduler`, each method is a job on that Dask cluster.
    seed
        Seed of the methods and the evaluation.

    Returns
    -------
    Comparison
        The scores and the panels, with a row for each method.
    """
    settings, extra = settings or DataSettings(), extra or {}
    _validate_method_names(methods, extra)
    check_classifiers(classifiers)
    labeled = load_labeled_cells(data, labels, settings, seed)
    cells = _remove_labels(labeled, data, settings, seed)
    if not (isinstance(size, Integral) and 1 <= size <= len(cells.usable_columns)):
        raise InputError(f"--size ({size}) must be from 1 to the {len(cells.usable_columns):,} usable genes")
    with threadpool_limits(1):
        evaluator = PanelEvaluator(labeled, classifiers, seed, assay)
    extra_jobs = [
        _Job(name, partial(_run_extra, method, cells, size, seed)) for name, method in extra.items()
    ]
    baseline_jobs = _create_baseline_jobs(methods, cells, size, seed)
    jobs = baseline_jobs + extra_jobs
    if settings.scheduler is None:
        results = _run_jobs_locally(evaluator, extra_jobs, baseline_jobs)
    else:
        logger.info(f"Running {len(jobs)} methods on {settings.scheduler}")
        with open_job_mapper(settings.scheduler) as map_jobs:
            results = map_jobs(partial(_run_job, evaluator), jobs)
    by_name = {job.name: result for job, result in zip(jobs, results, strict=True)}
    return _build_comparison({name: by_name[name] for name in (*extra, *methods)}, cells, evaluator)


def _validate_method_names(methods: Sequence[str], extra: Mapping[str, Method]) -> None:
    if isinstance(methods, str):
        raise InputError(f"methods must be a list, such as [{methods!r}]")
    for name in methods:
        if name not in METHOD_NAMES:
            raise InputError(f"--methods: {name!r} is not one of {', '.join(METHOD_NAMES)}")
        if name in extra:
            raise InputError(f"{name!r} is in both methods and extra; rename the extra method")


def _remove_labels(labeled: Cells, data: Source, settings: DataSettings, seed: int) -> Cells:
    """Reload the data if unlabeled cells were dropped, since that selection would leak label information."""
    if "no label" in labeled.summary.get("dropped", {}):
        labeled = load_cells(data, replace(settings, labels=None), seed=seed)
    return replace(labeled, labels=None, label_levels=None)


def _create_baseline_jobs(methods: Sequence[str], cells: Cells, size: int, seed: int) -> list[_Job]:
    """Return a job for each name, slowest first. The jobs share the usable genes and the pseudo-labels."""
    columns = cells.usable_columns
    usable = cells.take_genes(columns)
    with threadpool_limits(1):  # As inside a selector, so that the labels are the same.
        labels = selectors.pseudo_labels(usable, seed) if {*methods} & {*PSEUDO_LABEL_METHODS} else None

    def create_job(name: str) -> _Job:
        if name == ALL_GENES:
            return _Job(name, columns.copy)
        options = {"labels": labels} if name in PSEUDO_LABEL_METHODS else {}
        select = partial(getattr(selectors, name), usable, size=size, seed=seed, **options)
        return _Job(name, partial(_run_selector, select, columns))

    return [create_job(name) for name in dict.fromkeys((*SLOW_METHODS, *methods)) if name in methods]


def _run_selector(select: Callable[[], selectors.Ranking], usable_columns: np.ndarray) -> np.ndarray:
    return usable_columns[select().columns]


def _run_extra(method: Method, cells: Cells, size: int, seed: int) -> np.ndarray:
    genes = method(cells, size=size, seed=seed)
    if isinstance(genes, selectors.Ranking):
        columns = genes.columns  # Exact even where names repeat.
    else:
        columns = find_genes(cells.genes, list(map(str, genes)), option_name="the returned panel")
    if len(columns) != size:
        raise InputError(f"the returned panel has {len(columns)} genes, but size is {size}")
    return columns


def _select_panel(job: _Job) -> _Selection | str:
    """Run a job's method. Return the error message if it fails."""
    logger.info(f"Running {job.name}")
    start = time.perf_counter()
    try:
        return _Selection(job.select_columns(), time.perf_counter() - start)
    except Exception as error:  # A method may raise anything, and the other results must not be lost.
        return _describe_error(error)


def _score_selection(evaluator: PanelEvaluator, selection: _Selection | str) -> _MethodResult | str:
    """Score a result of `_select_panel`. Return the error message if either step has failed."""
    if isinstance(selection, str):
        return selection
    try:
        scores = evaluator.score_panel(selection.columns)
    except Exception as error:
        return _describe_error(error)
    scores.scores["seconds"] = selection.seconds
    return _MethodResult(selection.columns, scores)


def _describe_error(error: Exception) -> str:
    message = str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
    return " ".join(message.split())


def _run_job(evaluator: PanelEvaluator, job: _Job) -> _MethodResult | str:
    return _score_selection(evaluator, _select_panel(job))


def _run_jobs_locally(
    evaluator: PanelEvaluator, serial_jobs: list[_Job], parallel_jobs: list[_Job]
) -> list[_MethodResult | str]:
    """Run the jobs, and report progress in the log, or else in a progress bar on a terminal.

    The results are those of `parallel_jobs`, then those of `serial_jobs`. All scoring is parallel.
    """
    total, lock = len(serial_jobs) + len(parallel_jobs), Lock()
    finished: list[str] = []

    def finish_job(job: _Job) -> _MethodResult | str:
        selection = selections[job.name] if job.name in selections else _select_panel(job)
        result = _score_selection(evaluator, selection)
        with lock:
            finished.append(job.name)
            status = "Failed" if isinstance(result, str) else "Finished"
            logger.info(f"{status} {job.name} ({len(finished)} of {total} methods)")
            progress_bar.update()
        return result

    disable = logger.isEnabledFor(logging.INFO) or None
    with tqdm(desc="Comparing", total=total, unit="method", disable=disable, leave=False) as progress_bar:
        selections = {job.name: _select_panel(job) for job in serial_jobs}
        # Selectors save and restore both global states. Threads do so out of order, so restore them here.
        with threadpool_limits(1), warnings.catch_warnings():
            return thread_map(finish_job, parallel_jobs + serial_jobs)


def _build_comparison(
    results: dict[str, _MethodResult | str], cells: Cells, evaluator: PanelEvaluator
) -> Comparison:
    successes = {name: result for name, result in results.items() if isinstance(result, _MethodResult)}
    failures = {name: message for name, message in results.items() if isinstance(message, str)}
    notes = [f"{name} failed: {message}" for name, message in failures.items()]
    if not successes:
        raise InputError("; ".join(["no method returned a panel", *notes]))
    panels = {
        name: cells.names[result.columns].tolist() for name, result in successes.items() if name != ALL_GENES
    }
    scores = {name: result.scores for name, result in successes.items()}
    comparison = Comparison.from_scores(scores, evaluator, panels=panels, failures=failures)
    return replace(comparison, notes=comparison.notes + notes)

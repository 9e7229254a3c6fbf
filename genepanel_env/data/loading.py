"""Load any source as `Cells`, in three passes over its chunks: cell metrics, gene sums, selected rows."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from ..errors import InputError
from ..settings.data import DataSettings
from ..utils.parallel import Mapper, open_job_mapper
from .cells import Cells
from .chunks import Chunk
from .normalization import ValueTransform
from .quality_control import (
    DROPLET_SAMPLE_SIZE,
    MIN_CELLS,
    NO_VARIATION_MESSAGE,
    STANDARD_MIN_GENES,
    CellMetrics,
    compute_gene_statistics,
    compute_gene_sums,
    compute_max_mito,
    compute_min_genes,
    find_shallow_mode,
    is_ambient,
)
from .sketch import TRAINING_CELL_COUNT, Strata, sample_strata, sample_training_rows
from .sources import ChunkedMatrix, Source, open_chunked_matrix

logger = logging.getLogger(__name__)

type ChunkRows = tuple[Chunk, np.ndarray]


def load_cells(
    source: Source = None, settings: DataSettings | None = None, *, keep_all: bool = False, seed: int = 0
) -> Cells:
    """Read, filter and normalize an input, without modifying it.

    Parameters
    ----------
    source
        A path, several paths (read as batches), an AnnData, or None for the demo data. `Cells` are returned
        unchanged.
    settings
        How to read and filter the input. Above `settings.max_cells` cells, the result is a sketch.
    keep_all
        Return every cell in order, with no quality control, sketch or minimum size, which suits a matrix of
        only a panel's genes. Missing labels are then "". For an atlas, use `iter_cells`.
    seed
        Random seed of the sketch.

    Returns
    -------
    `Cells` of shape `(n_cells, n_genes)`. Genes that fail quality control keep their columns: see
    `Cells.usable_columns`.

    Raises
    ------
    InputError
        If the input is unreadable or ambiguous.
    """
    if isinstance(source, Cells):
        return source
    settings = settings or DataSettings()
    with open_chunked_matrix(source, settings) as matrix:
        if keep_all:
            values = _stack_rows([chunk.read() for chunk in matrix.chunks])
            return _build_cells(matrix, values, np.arange(len(matrix)))
        is_remote = matrix.is_backed and len(matrix) > settings.max_cells
        with open_job_mapper(settings.scheduler if is_remote else None) as map_jobs:
            return _filter_and_sketch(matrix, settings, map_jobs, seed)


def iter_cells(
    source: Source = None, settings: DataSettings | None = None, *, raw_counts: bool = False
) -> Iterator[Cells]:
    """Yield every cell of an input in order, one chunk at a time and without quality control.

    Parameters
    ----------
    source
        As for `load_cells`.
    settings
        How to read the input.
    raw_counts
        Unless `settings.layer` holds raw counts, read the layer of raw counts with the most genes, if there
        is one. `summary["scale"]` then ends with "counts".

    Yields
    ------
    `Cells` of shape `(n_chunk_cells, n_genes)`, whose gene statistics are those of the chunk.
    """
    if isinstance(source, Cells):
        yield source
        return
    with open_chunked_matrix(source, settings or DataSettings(), raw_counts=raw_counts) as matrix:
        for chunk in matrix.chunks:
            yield _build_cells(matrix, chunk.read(), np.arange(chunk.rows.start, chunk.rows.stop))


def _filter_and_sketch(matrix: ChunkedMatrix, settings: DataSettings, map_jobs: Mapper, seed: int) -> Cells:
    if len(matrix.genes) == 1:
        raise InputError("the data has only one gene; selection requires at least two")
    is_mitochondrial = (matrix.genes["kind"] == "mitochondrial").to_numpy()
    fraction = TRAINING_CELL_COUNT / len(matrix) if len(matrix) > settings.max_cells else 0
    measure_chunk = partial(_measure_chunk, matrix.transform, is_mitochondrial, fraction, seed)
    chunk_metrics, samples = zip(*map_jobs(measure_chunk, matrix.chunks), strict=True)
    metrics = CellMetrics(*map(np.concatenate, zip(*chunk_metrics, strict=True)))
    is_empty = np.zeros(len(matrix), bool)
    if settings.min_genes is None:
        bounds = np.cumsum([summary["cells"] for summary in matrix.input_summaries])[:-1]
        for input_rows in np.split(np.arange(len(matrix)), bounds):
            is_empty[_find_empty_droplets(matrix, metrics, input_rows, map_jobs)] = True
    rows, drop_counts = _filter_rows(matrix, metrics, is_empty, settings)

    statistics = None
    if (passed_count := len(rows)) > settings.max_cells:
        strata = Strata.fit(_stack_rows(list(samples)), seed)
        del samples
        summarize_rows = partial(_summarize_rows, matrix.transform, strata)
        sums, assignments = zip(*map_jobs(summarize_rows, _group_by_chunk(matrix, rows)), strict=True)
        statistics = compute_gene_statistics(np.sum(sums, axis=0), passed_count)
        rows = rows[sample_strata(np.concatenate(assignments), settings.max_cells, seed)]

    values = _stack_rows(map_jobs(_read_rows, _group_by_chunk(matrix, rows)))
    cells = _record_filtering(_build_cells(matrix, values, rows, statistics), drop_counts)
    if len(rows) < passed_count:
        logger.info(f"Sketched {len(rows):,} of {passed_count:,} cells, keeping rare populations")
    return cells


def _measure_chunk(
    transform: ValueTransform, is_mitochondrial: np.ndarray, fraction: float, seed: int, chunk: Chunk
) -> tuple[CellMetrics, sparse.csr_array]:
    """Return the cell metrics of a chunk, and the log values of its part of the sketch's training sample."""
    values = chunk.read()
    metrics = CellMetrics.from_counts(transform.to_counts(values), is_mitochondrial)
    rows = sample_training_rows(metrics.gene_count, fraction, [seed, chunk.rows.start])
    return metrics, transform.to_log(values[rows])


def _summarize_rows(transform: ValueTransform, strata: Strata, job: ChunkRows) -> tuple[np.ndarray, ...]:
    values = _read_rows(job)
    log = transform.to_log(values)
    return compute_gene_sums(transform.to_counts(values), log), strata.assign(log)


def _read_rows(job: ChunkRows) -> sparse.csr_array:
    chunk, rows = job
    return chunk.read()[rows]


def _group_by_chunk(matrix: ChunkedMatrix, rows: np.ndarray) -> list[ChunkRows]:
    """Pair each chunk with its part of the sorted `rows`, relative to the chunk's first row."""
    groups = np.split(rows, np.searchsorted(rows, [chunk.rows.stop for chunk in matrix.chunks[:-1]]))
    return [(chunk, group - chunk.rows.start) for chunk, group in zip(matrix.chunks, groups, strict=True)]


def _stack_rows(matrices: list[sparse.csr_array]) -> sparse.csr_array:
    return sparse.vstack(matrices, format="csr")


def _find_empty_droplets(
    matrix: ChunkedMatrix, metrics: CellMetrics, rows: np.ndarray, map_jobs: Mapper
) -> np.ndarray:
    """Return the empty droplets among the `rows` of one input, whatever their fraction of the molecules."""
    # Normalized cells all have the same total, so their numbers of genes measure their depth.
    depths = (metrics.depth if matrix.transform.has_raw_counts else metrics.gene_count)[rows]
    is_shallow = find_shallow_mode(depths)
    shallow_rows = rows[is_shallow]
    if not len(shallow_rows):
        return shallow_rows
    if matrix.transform.has_raw_counts:
        sample = shallow_rows[depths[is_shallow] >= depths[is_shallow].mean()]
        sample = sample[:: 1 + len(sample) // DROPLET_SAMPLE_SIZE]
        jobs = [job for job in _group_by_chunk(matrix, sample) if len(job[1])]
        if is_ambient(matrix.transform.to_counts(_stack_rows(map_jobs(_read_rows, jobs)))):
            return shallow_rows
    # The mode may include small cells, so apply only the threshold that the deep cells would have alone.
    min_genes = min(STANDARD_MIN_GENES, compute_min_genes(metrics.take(rows[~is_shallow])))
    return shallow_rows[metrics.gene_count[shallow_rows] < min_genes]


def _filter_rows(
    matrix: ChunkedMatrix, metrics: CellMetrics, is_empty: np.ndarray, settings: DataSettings
) -> tuple[np.ndarray, dict[str, int]]:
    """Return the rows that pass quality control, and the number of cells dropped for each reason."""
    min_genes = (
        compute_min_genes(metrics.take(~is_empty)) if settings.min_genes is None else settings.min_genes
    )
    has_genes = metrics.gene_count >= min_genes
    max_mito = settings.max_mito
    if max_mito is None:
        max_mito = compute_max_mito(metrics.mito_fraction[has_genes & ~is_empty])
    failures = {
        f"under {min_genes} genes": ~has_genes,
        "the depth of an empty droplet": is_empty,
        f"over {max_mito:.0%} mitochondrial counts": metrics.mito_fraction > max_mito,
    }
    if matrix.metadata.labels is not None:
        failures["no label"] = matrix.metadata.labels == ""
    passes, drop_counts = np.ones(len(matrix), bool), {}
    for reason, fails in failures.items():
        if count := int((passes & fails).sum()):
            drop_counts[reason] = count
        passes &= ~fails
    if passes.sum() < MIN_CELLS:
        reasons = _format_drop_counts(drop_counts)
        raise InputError(f"too few cells: {passes.sum()} are usable{reasons}, and {MIN_CELLS} are required")
    return np.flatnonzero(passes), drop_counts


def _format_drop_counts(drop_counts: dict[str, int]) -> str:
    reasons = ", ".join(f"{count:,} with {reason}" for reason, count in drop_counts.items())
    return f" ({reasons})" if reasons else ""


def _build_cells(
    matrix: ChunkedMatrix, values: sparse.csr_array, rows: np.ndarray, statistics: pd.DataFrame | None = None
) -> Cells:
    counts, log = matrix.transform.to_counts(values), matrix.transform.to_log(values)
    if statistics is None:
        statistics = compute_gene_statistics(compute_gene_sums(counts, log), len(rows))
    metadata = matrix.metadata
    summary: dict[str, Any] = {
        "inputs": matrix.input_summaries,
        "scale": matrix.transform.name,
        "cells_read": len(matrix),
        "genes_read": len(matrix.genes),
        "batch_names": metadata.batch_names,
    }
    return Cells(
        counts,
        log,
        matrix.genes.join(statistics),
        metadata.barcodes[rows],
        batch=None if metadata.batch is None else metadata.batch[rows],
        labels=None if metadata.labels is None else metadata.labels[rows],
        rows=rows,
        summary=summary,
        label_levels=None if metadata.label_levels is None else metadata.label_levels[:, rows],
    )


def _record_filtering(cells: Cells, drop_counts: dict[str, int]) -> Cells:
    """Log the result of quality control and add it to the summary. Raise if no gene is usable."""
    if not len(cells.usable_columns):
        raise InputError(NO_VARIATION_MESSAGE)
    cell_count, gene_count = sum(drop_counts.values()), len(cells.genes) - len(cells.usable_columns)
    logger.info(
        f"Quality control dropped {cell_count:,} cells{_format_drop_counts(drop_counts)} and"
        f" {gene_count:,} genes (constant, or detected in under 3 cells)"
    )
    summary = cells.summary | {
        "cells_dropped": cell_count,
        "genes_dropped": gene_count,
        "cells_used": len(cells),
        "dropped": drop_counts,
    }
    batch = cells.batch
    if batch is not None:  # Renumbered, since a batch may have lost all its cells.
        batch, codes = pd.factorize(batch)
        summary["batch_names"] = [cells.summary["batch_names"][code] for code in codes]
    return replace(cells, batch=batch, summary=summary)

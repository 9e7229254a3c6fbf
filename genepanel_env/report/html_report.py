"""report.html: one offline page, with its figures embedded as SVG."""

import base64
import io
import warnings
from collections.abc import Iterable
from importlib.metadata import version
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib import style
from matplotlib.figure import Figure
from scipy.linalg import orthogonal_procrustes

from ..clustering import compute_principal_components
from ..problem.problem import Problem
from ..selectors.preprocessing import sample_balanced_rows
from ..settings import RewardSettings
from ..utils.arrays import use_one_blas_thread
from ..utils.files import atomic_write
from . import charts
from .analysis import MAX_BASELINE_BASE_SIZE, MIN_CONFUSED_FRACTION, ReportData, get_structure_warning
from .export import build_order, describe_missing_ids, get_order_names, list_absent_genes
from .tables import resolve_reward

FIGURE_WIDTH = 10.4
MAX_DOT_PLOT_GENES, MAX_VOLCANO_PLOTS, VOLCANO_COLUMN_COUNT, CROWDING_ROW_COUNT = 64, 16, 4, 10
TRAINING_CURVES = {"charts/reward": "Reward", "charts/nmi": "NMI", "charts/entropy": "Policy entropy"}
STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "genepanel",
    "font.size": 9.5,
    "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": charts.GRAY,
    **dict.fromkeys(
        ["text.color", "axes.labelcolor", "xtick.labelcolor", "ytick.labelcolor"], charts.TEXT_COLOR
    ),
    **dict.fromkeys(["xtick.color", "ytick.color"], charts.GRAY),
}


@use_one_blas_thread()
def write_report(
    problem: Problem,
    table: pd.DataFrame,
    path: str | PathLike,
    *,
    estimate: dict[str, Any],
    history: pd.DataFrame | None = None,
    reward: RewardSettings | None = None,
    command: str | None = None,
) -> Path:
    """Write a panel's report as one HTML file, which has no scripts and fetches nothing.

    Parameters
    ----------
    problem
        The problem that `table` was made from.
    table
        The result of `panel_table`.
    path
        File to write.
    estimate
        The result of `estimate_quality`, for the same `reward`.
    history
        Training metrics, with a row for each step and TensorBoard's tags as columns. Without it, the page
        has no training curves.
    reward
        The reward whose view of the cells is scored. By default, that of `train`.
    command
        The command line that made the panel, to record on the page.

    Returns
    -------
    Path
        `path`.
    """
    data = ReportData(problem, table, resolve_reward(problem, reward))
    added, order = table[table["origin"] != "base"], build_order(problem, table)
    is_selected = "list" not in problem.summary.get("absent_genes", {})
    return write_page(
        "report.html",
        Path(path),
        problem=problem,
        command=command,
        view=data.evaluator.view,
        data=data,
        estimate=estimate,
        has_warning=bool(get_structure_warning(estimate)),
        is_selected=is_selected,
        has_priorities=bool(problem.contrasts.size) and is_selected,
        has_baselines=is_selected and bool(problem.priors) and data.base_size <= MAX_BASELINE_BASE_SIZE,
        figures=_draw_figures(data, history),
        colors=charts.get_colors(len(problem.populations)),
        genes=added.assign(label=get_order_names(added)),
        spares=data.spares.assign(label=get_order_names(data.spares)),
        top_expressed=table.assign(label=get_order_names(table)).nlargest(
            CROWDING_ROW_COUNT, "peak_expression"
        ),
        order_size=len(order),
        absent=list_absent_genes(problem),
        missing_ids=describe_missing_ids(order),
        min_confused_fraction=MIN_CONFUSED_FRACTION,
        max_dot_plot_genes=MAX_DOT_PLOT_GENES,
        max_volcano_plots=MAX_VOLCANO_PLOTS,
    )


def write_page(template_name: str, path: Path, **context: Any) -> Path:
    """Render a template with `context`, in which all text is escaped, and write it to `path`."""
    templates = Environment(loader=PackageLoader(__package__), autoescape=True, undefined=StrictUndefined)
    templates.filters |= {
        "percent": lambda value: "n/a" if np.isnan(value) else f"{value:.0%}",
        "points": lambda value: f"{round(100 * value):+d}" if round(100 * value) else "0",
        "commas": "{:,.0f}".format,
        "records": lambda table: table.to_dict("records"),
    }
    templates.tests["option"] = lambda text: text.startswith("--")
    page = templates.get_template(template_name).render(version=version("genepanel"), **context)
    with atomic_write(path) as file:
        file.write(page.encode(errors="replace"))
    return path


def _draw_figures(data: ReportData, history: pd.DataFrame | None) -> dict[str, str]:
    """Return each figure as the data URL of an SVG image, in which a browser runs and fetches nothing."""
    with style.context(["default", STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The browser's fonts draw the text.
        figures = {"embeddings": _draw_embeddings(data), "confusion": _draw_confusion(data)}
        if data.size_curve is not None:
            figure = figures["sizes"] = _create_figure(5.6, 3.6, left=0.6, bottom=0.5, top=0.35)
            charts.draw_size_curve(figure.subplots(), data.size_curve, len(data.genes), data.base_size)
        if len(data.added_genes):
            figures |= {"dots": _draw_dot_plot(data), "volcanoes": _draw_volcano_plots(data)}
        if history is not None and len(history) > 1 and history.columns.isin(list(TRAINING_CURVES)).any():
            figures["training"] = _draw_training_curves(history)
        return {name: _encode_svg(figure) for name, figure in figures.items()}


def _draw_embeddings(data: ReportData) -> Figure:
    problem, seed, rows = data.problem, data.problem.settings.seed, data.evaluator.sample_rows
    shown = sample_balanced_rows(problem.labels[rows], charts.EMBEDDING_CELL_COUNT, seed)
    scaled = data.evaluator.get_scaled(data.genes)[shown]
    panel_components = compute_principal_components(scaled, charts.EMBEDDING_COMPONENT_COUNT)
    full, panel = (
        charts.compute_embedding_2d(c, seed) for c in (problem.embedding[rows[shown]], panel_components)
    )
    embeddings = {"All genes": full, "Panel genes only": panel @ orthogonal_procrustes(panel, full)[0]}
    numbers = [str(index) for index in range(len(problem.populations))]  # Names would cover the cells.
    figure = _create_figure(FIGURE_WIDTH, 4.4, top=0.3)
    axes = figure.subplots(1, 2, gridspec_kw={"wspace": 0.05})
    for ax, (title, points) in zip(axes, embeddings.items(), strict=True):
        charts.draw_embedding(ax, points, problem.labels[rows[shown]], numbers)
        ax.set_title(title, y=1)
        ax.spines[:].set_visible(True)
    return figure


def _draw_dot_plot(data: ReportData) -> Figure:
    genes, populations = data.added_genes[:MAX_DOT_PLOT_GENES], data.problem.populations.tolist()
    names = data.gene_names[genes].tolist()
    height = 0.22 * min(len(populations), charts.MAX_LABELED_POPULATIONS) + _measure_margin(names) + 0.5
    figure = _create_figure(
        FIGURE_WIDTH, height, _measure_margin(populations), _measure_margin(names), top=0.4
    )
    charts.draw_dot_plot(figure.subplots(), data.markers.statistics.take_genes(genes), names, populations)
    return figure


def _draw_confusion(data: ReportData) -> Figure:
    names = data.problem.populations.tolist()
    row_count, margin = np.clip(len(names), 8, charts.MAX_LABELED_POPULATIONS), _measure_margin(names) + 0.3
    width, height = min(0.45 * row_count + margin, FIGURE_WIDTH), 0.24 * row_count + margin
    figure = _create_figure(width, height, left=margin, bottom=margin)
    charts.draw_confusion(figure.subplots(), data.result.confusion, names)
    return figure


def _draw_volcano_plots(data: ReportData) -> Figure:
    others = np.setdiff1d(np.arange(data.problem.n_candidates), data.genes)
    statistics = data.markers.statistics.take_genes(np.concatenate([data.added_genes, others]))
    populations = np.sort(np.argsort(-statistics.sizes, kind="stable")[:MAX_VOLCANO_PLOTS])
    row_count = -(-len(populations) // VOLCANO_COLUMN_COUNT)
    figure = _create_figure(FIGURE_WIDTH, 1.9 * row_count + 0.4, left=0.7, bottom=0.55, top=0.3)
    grid = figure.add_gridspec(row_count, VOLCANO_COLUMN_COUNT, hspace=0.45, wspace=0.27)
    for index, population in enumerate(populations):
        ax = figure.add_subplot(grid[index])
        charts.draw_volcano(ax, statistics, population, data.gene_names[data.added_genes].tolist())
        ax.set_title(charts.format_label(data.problem.populations[population]), y=1)
        for axis in (
            ax.xaxis,
            ax.yaxis,
        ):  # Otherwise Matplotlib measures every tick to position an empty label.
            axis.set_label_coords(0, 0)
    figure.supxlabel(charts.VOLCANO_AXES["xlabel"], size="medium")
    figure.supylabel(charts.VOLCANO_AXES["ylabel"], x=0.003, size="medium")
    return figure


def _draw_training_curves(history: pd.DataFrame) -> Figure:
    tags = [tag for tag in TRAINING_CURVES if tag in history]
    figure = _create_figure(FIGURE_WIDTH, 2.4, left=0.6, bottom=0.5, top=0.3)
    axes = figure.subplots(1, len(tags), squeeze=False, gridspec_kw={"wspace": 0.25})
    for ax, tag in zip(axes.flat, tags, strict=True):
        charts.draw_training_curve(ax, history[tag], TRAINING_CURVES[tag])
    return figure


def _create_figure(
    width: float, height: float, left: float = 0.05, bottom: float = 0.05, top: float = 0.1
) -> Figure:
    """Create a figure with fixed margins, in inches. Automatic layout would double the drawing time."""
    figure = Figure((width, height))
    figure.subplots_adjust(left / width, bottom / height, 1 - 0.1 / width, 1 - top / height)
    return figure


def _measure_margin(names: Iterable[str]) -> float:
    """Return the margin, in inches, that the longest of `names` needs as a tick label."""
    return 0.15 + 0.08 * min(max(map(len, names)), charts.MAX_LABEL_LENGTH)


def _encode_svg(figure: Figure) -> str:
    figure.savefig(file := io.BytesIO(), format="svg", dpi=150, metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(file.getvalue()).decode()

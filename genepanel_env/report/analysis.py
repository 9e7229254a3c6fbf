"""A panel's estimate and verdict, and the other measurements that the report shows."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from ..evaluation import CrossValidationResult, PanelEvaluator, estimate_panel
from ..problem.coverage import Coverage
from ..problem.problem import Problem
from ..problem.reward import get_coverage
from ..settings import RewardSettings
from ..utils.arrays import use_one_blas_thread
from .export import get_order_names
from .markers import get_markers
from .tables import get_panel_indices, get_table_indices, resolve_reward, spare_table

GRADES = {"well": 0.85, "fairly well": 0.7, "only in part": 0.4, "poorly": -np.inf}
"""Minimum of accuracy and macro recall for each grade, both rescaled so that chance is 0 and perfect is 1."""
STRUCTURE_WARNINGS = {
    "none": "The data shows no structure: it looks like noise or a single population",
    "continuous": "The data shows no distinct populations: it may be one type, a gradient or too shallow",
}
MIN_CONFUSED_FRACTION = 0.1
MIN_RECALL_DROP, MIN_LOST_CELLS = 0.2, 3
"""A population depends on a gene if it loses this much recall, and this many cells, without it."""
MARKER_COUNT, CROWDING_GENE_COUNT, RANDOM_PANEL_COUNT = 4, 3, 3
MAX_BASELINE_BASE_SIZE = 1000
"""Beside a larger base panel, each further panel to score costs seconds, and differs by almost nothing."""
PRIOR_NAMES = {
    "forward": "Forward selection",
    "markers": "Cluster markers",
    "cellbrf": "CellBRF",
    "gene_basis": "geneBasis",
    "hrg": "HRG",
}


@use_one_blas_thread()
def estimate_quality(
    problem: Problem,
    panel: np.ndarray | Sequence,
    reward: RewardSettings | None = None,
    *,
    selected: bool = True,
) -> dict[str, Any]:
    """Estimate by cross-validation how well a panel separates the populations in the assay.

    Parameters
    ----------
    problem
        The prepared problem.
    panel
        A mask over the candidates, of shape `(n_candidates,)`, or their names.
    reward
        The reward whose assay model, thinning and normalization apply. By default, that of `train`.
    selected
        Whether the panel was selected on this problem. False for a list from elsewhere.

    Returns
    -------
    dict
        The `estimate` of run.json, in JSON types: the metrics and a `verdict` (docs/outputs.md).
    """
    genes = get_panel_indices(problem, panel)
    estimate = estimate_panel(
        get_evaluator(problem, resolve_reward(problem, reward)), genes, selected=selected
    )
    return estimate | {"verdict": format_verdict(estimate)}


def get_evaluator(problem: Problem, reward: RewardSettings) -> PanelEvaluator:
    """Return the evaluator of `problem`, whose cached results the estimate and the report share."""
    if (key := (PanelEvaluator, reward)) not in problem.cache:
        problem.cache[key] = PanelEvaluator.from_problem(problem, reward)
    return problem.cache[key]


def get_structure_warning(estimate: dict[str, Any]) -> str:
    """Return why the populations of `estimate` may not be cell types, or ""."""
    return STRUCTURE_WARNINGS.get("none" if estimate["populations"] == 1 else estimate["structure"], "")


def format_verdict(estimate: dict[str, Any]) -> str:
    """Summarize `estimate` in one or two sentences."""
    has_labels, warning = estimate["measured_against"] == "given labels", get_structure_warning(estimate)
    accuracy, macro_f1 = (
        "{:.0%} ({:.0%} to {:.0%})".format(estimate[name], *estimate[f"{name}_interval"])
        for name in ("accuracy", "macro_f1")
    )
    scores = (
        f"Cross-validated accuracy is {accuracy} and macro-F1 {macro_f1}, against"
        f" {estimate['measured_against']}, on {estimate['view']}."
    )
    if not warning:
        return f"{_format_grade(estimate, has_labels)} {scores}".strip()
    if has_labels:
        return f"{warning}. {scores}"
    if warning == STRUCTURE_WARNINGS["none"]:
        return f"{warning}. Its clusters are arbitrary, so do not order a panel that is based on them."
    return f"{warning}, so its clusters may not be cell types. {scores}"


def _format_grade(estimate: dict[str, Any], has_labels: bool) -> str:
    if (tested_count := estimate["populations_tested"]) < 2:
        return ""
    chance_levels = {"accuracy": estimate["chance_accuracy"], "macro_recall": 1 / tested_count}
    skill = min((estimate[name] - chance) / (1 - chance) for name, chance in chance_levels.items())
    grade = next(word for word, minimum in GRADES.items() if skill >= minimum)
    subject = f"{estimate['populations']} {'given cell types' if has_labels else 'populations'}"
    caveats = []
    if missed := estimate["missed"]:
        caveats.append(
            f"recall is under 50% for {missed[0] if len(missed) == 1 else f'{len(missed)} of them'}"
        )
    if untested_count := estimate["populations"] - tested_count:
        caveats.append(f"{untested_count} of them {'is' if untested_count == 1 else 'are'} too rare to test")
    if untested_count > tested_count:
        subject = f"{tested_count} largest of the {subject}"
    conjunction = "" if not caveats else ", but " if grade.endswith("well") else ": "
    return f"The panel separates the {subject} {grade}{conjunction}{', and '.join(caveats)}."


def list_markers(problem: Problem, genes: np.ndarray) -> list[list[str]]:
    """Return for each population the names of its best specific markers among the gene indices `genes`."""
    markers, names = get_markers(problem), _get_gene_names(problem)
    populations = range(len(problem.populations))
    return [names[markers.rank_markers(index, genes)[:MARKER_COUNT]].tolist() for index in populations]


def _get_gene_names(problem: Problem) -> np.ndarray:
    return get_order_names(problem.genes.rename(columns={"name": "gene"})).to_numpy()


class ReportData:
    """The tables of one panel's report. All scores come from one evaluator, so they share cells and folds.

    Parameters
    ----------
    problem
        The problem that `table` was made from.
    table
        The result of `panel_table`.
    reward
        The reward whose view of the cells is scored.

    Attributes
    ----------
    genes
        The rows of `problem.genes` for `table`, of which the first `base_size` are the base panel's.
    gene_names
        The name to show for each row of `problem.genes`.
    """

    def __init__(self, problem: Problem, table: pd.DataFrame, reward: RewardSettings) -> None:
        self.problem, self.table, self.reward = problem, table, reward
        self.genes = get_table_indices(problem, table)
        self.base_size = int((table["origin"] == "base").sum())
        self.added_genes = self.genes[self.base_size :]
        self.gene_names = _get_gene_names(problem)
        self.spares = spare_table(problem, table, reward=reward)
        self.markers = get_markers(problem)
        self.evaluator = get_evaluator(problem, reward)
        self.result: CrossValidationResult = self.evaluator.cross_validate(self.genes)

    @cached_property
    def size_curve(self) -> pd.DataFrame | None:
        """Scores of the first genes of the ranking, and on into the spares."""
        if self.base_size > MAX_BASELINE_BASE_SIZE:
            return None
        ranked = np.concatenate([self.genes, get_table_indices(self.problem, self.spares)])
        curve = self.evaluator.compute_size_curve(ranked, len(self.genes), int(self.table["fixed"].sum()))
        if self.base_size:
            curve = pd.concat([self.evaluator.score_panels({-1: self.genes[: self.base_size]}), curve])
        return curve

    @cached_property
    def baselines(self) -> pd.DataFrame:
        """Scores of the panel, each prior and random candidates, at the same size and constraints."""
        problem, rng = self.problem, np.random.default_rng(self.problem.settings.seed)
        selection_count = self._selection_count
        priorities = {}
        for name, genes in problem.priors.items():
            padding = f" + {selection_count - len(genes)} random" if len(genes) < selection_count else ""
            priority = priorities[PRIOR_NAMES.get(name, name) + padding, 0] = rng.random(problem.n_candidates)
            priority[genes] = 1 + np.arange(len(genes), 0, -1)
        for draw in range(RANDOM_PANEL_COUNT):
            priorities["Random candidates", draw] = rng.random(problem.n_candidates)
        panels = {key: self._choose_panel(priority) for key, priority in priorities.items()}
        panels = {("This panel", 0): self.genes} | panels
        scores = self.evaluator.score_panels(dict(enumerate(panels.values())))
        return scores.groupby(np.array([name for name, _ in panels]), sort=False).mean()

    @cached_property
    def confusion_fractions(self) -> np.ndarray:
        """The confusion matrix with rows that sum to 1, or to 0 for an untested population."""
        return self.result.confusion / np.maximum(self.result.confusion.sum(axis=1, keepdims=True), 1)

    @cached_property
    def confusions(self) -> pd.DataFrame:
        """The confused pairs: those of distinct populations first, then by the fraction confused."""
        fractions, names = self.confusion_fractions, self.problem.populations
        rows, columns = np.nonzero(fractions - np.diag(fractions.diagonal()) >= MIN_CONFUSED_FRACTION)
        pairs = {"population": names[rows], "predicted": names[columns], "fraction": fractions[rows, columns]}
        table = pd.DataFrame(pairs | {"is_related": self.markers.is_related[rows, columns]})
        return table.sort_values(["is_related", "fraction"], ascending=[True, False])

    @cached_property
    def populations(self) -> pd.DataFrame:
        """For each population: markers, recall, main confusion and the gene that it depends on."""
        problem, indices = self.problem, np.arange(len(self.problem.populations))
        errors = self.confusion_fractions * (indices[:, None] != indices)
        table = self.result.recall.reset_index(drop=True)
        table = table.assign(
            name=problem.populations,
            size=np.bincount(problem.labels),
            markers=list_markers(problem, np.arange(len(problem.genes))),
            top_genes=[self._list_top_genes(index) for index in indices.tolist()],
            panel_markers=list_markers(problem, self.genes),
            panel_marker_count=self.markers.is_specific[self.genes].sum(axis=0),
            confused_with=problem.populations[errors.argmax(axis=1)],
            confused_fraction=errors.max(axis=1),
            is_related=self.markers.is_related[indices, errors.argmax(axis=1)],
            depends_on="",
        )
        if not len(self.added_genes):
            return table
        ablated = np.nan_to_num(self.evaluator.compute_recall_without_each_gene(self.genes, self.added_genes))
        drop = table["recall"] - ablated.min(axis=0)
        is_dependent = (drop >= MIN_RECALL_DROP) & ((drop * table["cells"]).round() >= MIN_LOST_CELLS)
        key_genes = self.gene_names[self.added_genes[ablated.argmin(axis=0)]]
        return table.assign(
            depends_on=np.where(is_dependent, key_genes, ""), recall_without=ablated.min(axis=0)
        )

    @cached_property
    def base_result(self) -> CrossValidationResult:
        """The cross-validation of the base panel alone."""
        return self.evaluator.cross_validate(self.genes[: self.base_size])

    @cached_property
    def add_on_gains(self) -> pd.DataFrame:
        """Each population's recall with the base panel alone and with the add-ons, largest gain first."""
        markers = list_markers(self.problem, self.added_genes)
        table = self._compare_recall(self.base_result).assign(markers=markers)
        return table.dropna().sort_values("change", ascending=False)

    @cached_property
    def unprioritized_result(self) -> CrossValidationResult:
        """The cross-validation of a forward selection of the same size, without the priorities."""
        problem = self.problem
        coverage = Coverage(get_coverage(problem, self.reward).regressions[:1])
        fixed = np.arange(problem.n_candidates, len(problem.genes))
        # Twice the size, so that a gene that --max-crowding rejects is followed by a ranked one.
        ranked = coverage.select_forward(min(2 * self._selection_count, problem.n_candidates), fixed)
        priority = np.zeros(problem.n_candidates)
        priority[ranked] = np.arange(len(ranked), 0, -1)
        return self.evaluator.cross_validate(self._choose_panel(priority))

    @cached_property
    def priority_effects(self) -> pd.DataFrame:
        """Each population's recall without and with the priorities: the prioritized ones, then by loss."""
        type_count, contrasts = len(self.problem.settings.priority_types), self.problem.contrasts
        is_prioritized = (contrasts[:type_count] > 0).any(axis=0) | contrasts[type_count:].any(axis=0)
        table = self._compare_recall(self.unprioritized_result).assign(is_prioritized=is_prioritized)
        return table.dropna().sort_values(["is_prioritized", "change"], ascending=[False, True])

    @cached_property
    def pair_errors(self) -> pd.DataFrame:
        """For each pair to distinguish, the balanced error rate among its cells predicted as either side."""
        settings, rows = self.problem.settings, []
        pairs = zip(settings.distinguish[::2], settings.distinguish[1::2], strict=True)
        for pair, signs in zip(pairs, self.problem.contrasts[len(settings.priority_types) :], strict=True):
            sides, errors = np.array([signs > 0, signs < 0], float), []
            for result in self.unprioritized_result, self.result:
                counts = sides @ result.confusion @ sides.T + 1e-9  # A side with no cell left is at chance.
                errors.append(1 - np.mean(counts.diagonal() / counts.sum(axis=1)))
            rows.append((*pair, *errors))
        return pd.DataFrame(rows, columns=["first", "second", "before", "after"])

    @cached_property
    def batches(self) -> pd.DataFrame | None:
        """Each batch's scores and its population of lowest recall."""
        if (batch := self.problem.batch) is None:
            return None
        table, names = self.result.score_groups(batch), self.problem.summary.get("batch_names")
        recalls = [self.result.select_cells(batch == code).recall for code in table.index]
        # The recall of a few cells is noise, unless the batch has no larger population.
        recalls = [r["recall"][r["cells"] >= min(10, r["cells"].max())] for r in recalls]
        return table.assign(
            name=[names[code] if names else f"batch {code}" for code in table.index],
            weakest=[recall.idxmin() for recall in recalls],
            weakest_recall=[recall.min() for recall in recalls],
        )

    @cached_property
    def crowding(self) -> pd.DataFrame:
        """Each population's summed expression and the genes that contribute most, highest sum first."""
        expression = self.problem.expression[self.genes]
        totals = expression.sum(axis=0)
        top_rows = np.argsort(-expression, axis=0)[:CROWDING_GENE_COUNT].T
        contributors = [
            [
                (self.gene_names[self.genes[row]], expression[row, index])
                for row in rows
                if expression[row, index]
            ]
            for index, rows in enumerate(top_rows)
        ]
        columns = {"name": self.problem.populations, "total": totals, "genes": contributors}
        table = pd.DataFrame(columns | {"added": expression[self.base_size :].sum(axis=0)})
        return table.sort_values("total", ascending=False)

    @property
    def _selection_count(self) -> int:
        return int((self.genes < self.problem.n_candidates).sum())

    def _choose_panel(self, priority: np.ndarray) -> np.ndarray:
        """Return the genes of the panel of this size that best follows `priority` under the constraints."""
        constraints = replace(self.problem.constraints, selection_count=self._selection_count)
        return self.problem.get_gene_indices(constraints.choose(priority))

    def _compare_recall(self, other: CrossValidationResult) -> pd.DataFrame:
        before, after = other.recall["recall"].to_numpy(), self.result.recall["recall"].to_numpy()
        columns = {"before": before, "after": after, "change": after - before}
        return pd.DataFrame(
            {"name": self.problem.populations, "size": np.bincount(self.problem.labels)} | columns
        )

    def _list_top_genes(self, population: int) -> list[str]:
        """Return the most elevated genes, by which a population without specific markers is recognized."""
        scores = self.markers.scores[:, population]
        genes = np.argsort(-scores, kind="stable")[:MARKER_COUNT]
        return self.gene_names[genes[scores[genes] > 0]].tolist()

"""`evaluate`: the scores of any gene lists on a data set."""

import logging
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Any, Self

import pandas as pd

from ..data import DataSettings, Source
from ..settings import RewardSettings
from ..utils.arrays import use_one_blas_thread
from ..utils.parallel import thread_map
from . import metrics
from .classifiers import Classifier, check_classifiers
from .evaluator import PanelEvaluator, PanelScores
from .loading import Panel, find_panel_columns, load_labeled_cells, name_panels
from .tables import format_table, save_tables

logger = logging.getLogger(__name__)


@dataclass(frozen=True, repr=False)
class Evaluation:
    """The scores of some panels. Print it, or `save` it as CSV files.

    Attributes
    ----------
    scores
        A row for each panel, and a column for each score.
    confusions
        For each `(panel, classifier)`, the test cells by true type (rows) and predicted type.
    assay_recall
        For each panel and type, the cross-validated `recall` under the assay model, its bounds `recall_low`
        and `recall_high`, and the number of `cells`.
    true_labels
        False if the scores are against pseudo-labels.
    notes
        Sentences that state what was scored.
    """

    scores: pd.DataFrame
    confusions: dict[tuple[str, str], pd.DataFrame]
    assay_recall: pd.DataFrame
    true_labels: bool
    notes: list[str]

    @classmethod
    def from_scores(
        cls, results: Mapping[str, PanelScores], evaluator: PanelEvaluator, **fields: Any
    ) -> Self:
        """Collect the scores of several panels.

        Parameters
        ----------
        results
            The result of `evaluator.score_panel`, by panel name.
        evaluator
            The evaluator that scored them.
        **fields
            Further fields of a subclass.

        Returns
        -------
        The evaluation.
        """
        scores = pd.DataFrame([result.scores for result in results.values()], pd.Index(results, name="panel"))
        confusions = {
            (panel, classifier): counts
            for panel, result in results.items()
            for classifier, counts in result.confusions.items()
        }
        recalls = {
            name: result.assay_recall for name, result in results.items() if result.assay_recall is not None
        }
        assay_recall = pd.concat(recalls, names=["panel"]) if recalls else pd.DataFrame()
        return cls(scores, confusions, assay_recall, evaluator.has_true_labels, evaluator.notes, **fields)

    @property
    def recall(self) -> pd.DataFrame:
        """Recall of each type (columns) on the test cells, for each panel and classifier."""
        rows = [
            pd.Series(metrics.compute_recall(counts.to_numpy()), counts.index)
            for counts in self.confusions.values()
        ]
        return pd.DataFrame(rows, pd.MultiIndex.from_tuples(self.confusions, names=["panel", "classifier"]))

    def get_tables(self) -> dict[str, pd.DataFrame]:
        """Return the tables that `save` writes, by file name."""
        tables = {"scores": self.scores}
        if self.confusions:
            counts = pd.concat(self.confusions, names=["panel", "classifier"]).stack().to_frame("cells")
            tables |= {"recall": self.recall.stack().to_frame("recall"), "confusion": counts}
        return tables if self.assay_recall.empty else tables | {"assay_recall": self.assay_recall}

    def save(self, folder: str | PathLike) -> None:
        """Write the tables as CSV files, and the notes as notes.txt.

        Parameters
        ----------
        folder
            The output directory, which is created if needed. If a file would change, the existing files
            of these names are first copied to a new subdirectory, backup-N.
        """
        save_tables(folder, self.get_tables(), self.notes)

    def __repr__(self) -> str:
        parts = ["\n".join(self.notes), format_table(self.scores.astype(object).T)]
        if self.confusions:
            parts.append("Recall of each type:\n" + format_table(self.recall.T))
        if not self.assay_recall.empty:
            parts.append("Cross-validated recall under the assay view:\n" + format_table(self.assay_recall))
        return "\n\n".join(parts)


def evaluate(
    data: Source,
    panels: Panel | Sequence[Panel] | Mapping[str, Panel],
    *,
    labels: str | None = None,
    classifiers: Sequence[Classifier] = ("mlp", "scda"),
    assay: RewardSettings | None = None,
    skip_unknown: bool = False,
    settings: DataSettings | None = None,
    seed: int = 0,
) -> Evaluation:
    """Score gene panels by clustering, by classification, and by cross-validation under the assay model.

    Parameters
    ----------
    data
        A path, several paths or an AnnData.
    panels
        One panel (a file or a list of genes), a sequence of panels, or a mapping from names to panels.
    labels
        The per-cell column of known types. Without it, the scores are against pseudo-labels.
    classifiers
        Classifiers to train on each panel: "mlp", "scda", "knn", "lda" or "logistic".
    assay
        Settings whose assay model, thinning and normalization define the view of the `assay_*` scores.
        By default, those of `train`.
    skip_unknown
        Warn about genes that the data lacks, instead of raising `InputError`.
    settings
        How to read and filter `data`.
    seed
        Seed of the pseudo-labels, the splits, the classifiers and the assay model.

    Returns
    -------
    The scores, with a row for each panel.
    """
    check_classifiers(classifiers)
    cells = load_labeled_cells(data, labels, settings, seed)
    columns = {
        name: find_panel_columns(cells, panel, name, skip_unknown)
        for name, panel in name_panels(panels).items()
    }
    for name, genes in columns.items():
        logger.info(f"Scoring {name}: {len(genes):,} genes")
    # Classifiers save and restore the warning filters. Threads do so out of order, so restore them here.
    with use_one_blas_thread(), warnings.catch_warnings():
        evaluator = PanelEvaluator(cells, classifiers, seed, assay)
        results = thread_map(evaluator.score_panel, columns.values())
    return Evaluation.from_scores(dict(zip(columns, results, strict=True)), evaluator)

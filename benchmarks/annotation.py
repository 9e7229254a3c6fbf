"""Measure `annotate` across studies and platforms, beside logistic regression and k-NN.

python -m benchmarks.annotation [--data-directory DIR] [--page docs/evaluation.md]
"""

import warnings
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

import anndata
import numpy as np
import pandas as pd
import tyro
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from threadpoolctl import threadpool_limits

from genepanel_env import selectors
from genepanel_env.clustering import standardize
from genepanel_env.data import Cells, DataSettings, load_cells
from genepanel_env.data.registry import load_dataset
from genepanel_env.evaluation import annotate
from genepanel_env.problem.assay import normalize_within_panel

from .pages import publish_passage

PANEL_SIZE, MAX_QUERY_CELLS = 50, 4000
AMBIGUOUS = "ambiguous"
"""Cells of this class stay in the query, but are not scored."""

# Model-labelled: each data set's type names, mapped to those that a pair has in common. Others keep theirs.
TYPE_NAMES = {
    "pbmc3k": {
        "CD4 T": ["Naive CD4 T", "Memory CD4 T"],
        "CD14 monocyte": ["CD14+ Mono"],
        "CD16 monocyte": ["FCGR3A+ Mono"],
    },
    "kang_ifnb": {
        "CD4 T": ["CD4+ T cells"],
        "CD8 T": ["CD8+ T cells"],
        "NK": ["NK cells"],
        "CD14 monocyte": ["CD14+ Monocytes"],
        "CD16 monocyte": ["CD16+ Monocytes"],
        AMBIGUOUS: ["T"],
    },
    "zheng_pbmc_facs": {
        "CD4 T": ["CD4+ T Helper2", "CD4+/CD45RO+ Memory", "CD4+/CD25 T Reg", "CD4+/CD45RA+/CD25- Naive T"],
        "CD8 T": ["CD8+ Cytotoxic T", "CD8+/CD45RA+ Naive Cytotoxic"],
        "B": ["CD19+ B"],
        "NK": ["CD56+ NK"],
        "CD14 monocyte": ["CD14+ Monocyte"],
    },
    "pijuansala_embryo_2989g": {
        "Erythroid": ["Erythroid1", "Erythroid2", "Erythroid3"],
        "Blood progenitors": ["Blood progenitors 1", "Blood progenitors 2"],
        "Gut": ["Def. endoderm"],
        "Paraxial mesoderm": ["Somitic mesoderm"],
    },
    "spatial_seqfish_embryo": {
        "Gut": ["Gut tube", "Definitive endoderm"],
        "Paraxial mesoderm": ["Cranial mesoderm", "Dermomyotome", "Sclerotome", "Anterior somitic tissues"],
        "Pharyngeal mesoderm": ["Splanchnic mesoderm"],
        "Mesenchyme": ["Mixed mesenchymal mesoderm"],
        "ExE mesoderm": ["Lateral plate mesoderm"],
    },
    "tasic2016_cortex": {
        "L5": ["L5a", "L5b"],
        "L6": ["L6a", "L6b"],
        "Endothelial": ["Endothelial Cell"],
        "OPC": ["Oligodendrocyte Precursor Cell"],
    },
    "spatial_starmap_visp": {
        "L2/3": ["eL2/3"],
        "L4": ["eL4"],
        "L5": ["eL5"],
        "L6": ["eL6-1", "eL6-2"],
        "Oligodendrocyte": ["Oligo"],
        "Astrocyte": ["Astro-1", "Astro-2"],
        "Endothelial": ["Endo", "Smc"],
        "Microglia": ["Micro"],
        "Pvalb": ["PVALB"],
        "Sst": ["SST"],
        "Vip": ["VIP"],
        "Ndnf": ["Reln"],
        AMBIGUOUS: ["HPC"],
    },
    "spatial_merfish_hypothalamus": {
        "neurons": ["Inhibitory", "Excitatory"],
        "astrocytes": ["Astrocyte"],
        "oligos": [*(f"OD Mature {number}" for number in range(1, 5)), "OD Immature 1", "OD Immature 2"],
        "endothelial": ["Endothelial 1", "Endothelial 2", "Endothelial 3"],
        "ependymal": ["Ependymal"],
        "microglia": ["Microglia"],
        "vsm": ["Pericytes"],
    },
    "saunders_hippocampus": {
        "neurons": ["CA1", "CA3", "Entorihinal", "Denate", "Interneuron", "Neuron.Slc17a6", "Cajal_Retzius"],
        "astrocytes": ["Astrocyte"],
        "oligos": ["Oligodendrocyte", "Polydendrocyte"],
        "endothelial": ["Endothelial_Stalk", "Endothelial_Tip"],
        "ependymal": ["Ependymal"],
        "microglia": ["Microglia_Macrophages"],
        "vsm": ["Mural"],
        AMBIGUOUS: ["Neurogenesis", "Choroid"],
    },
}


class Pair(NamedTuple):
    reference: str
    query: str
    withheld: str | None = None
    """A type that is removed from the reference before the panel is chosen."""


PAIRS = [
    Pair("pbmc3k", "kang_ifnb"),
    Pair("pbmc3k", "zheng_pbmc_facs"),
    Pair("baron_mouse1", "baron_mouse2", "ductal"),
    Pair("romanov_hypothalamus", "spatial_merfish_hypothalamus"),
    Pair("pijuansala_embryo_2989g", "spatial_seqfish_embryo"),
    Pair("tasic2016_cortex", "spatial_starmap_visp"),
    # The method's constants were chosen on the pairs above, and not on these.
    Pair("kang_ifnb", "zheng_pbmc_facs"),
    Pair("saunders_hippocampus", "spatial_merfish_hypothalamus", "ependymal"),
    Pair("saunders_hippocampus", "romanov_hypothalamus", "oligos"),
]
BASELINES = {
    "Logistic": lambda: LogisticRegression(max_iter=200),
    "k-NN": lambda: KNeighborsClassifier(15, algorithm="brute"),
}


@cache
def load_mapped(name: str, data_directory: Path | None) -> anndata.AnnData:
    """Load at most `MAX_QUERY_CELLS` cells, with the common type names."""
    data = load_dataset(name, data_directory)
    data = data[np.sort(np.random.default_rng(1).permutation(data.n_obs)[:MAX_QUERY_CELLS])].copy()
    data.var_names_make_unique()
    common_names = {old: new for new, names in TYPE_NAMES.get(name, {}).items() for old in names}
    data.obs["cell_type"] = data.obs["cell_type"].astype(str).replace(common_names)
    return data


def load_reference(pair: Pair, query: anndata.AnnData, data_directory: Path | None) -> Cells:
    data = load_mapped(pair.reference, data_directory)
    data = data[~data.obs["cell_type"].isin([pair.withheld, AMBIGUOUS])].copy()
    cells = load_cells(data, DataSettings(labels="cell_type"))
    return cells.take_genes(np.flatnonzero(pd.Index(cells.names).isin(query.var_names)))


def compute_calibration_error(confidence: np.ndarray, is_correct: np.ndarray) -> float:
    """The expected calibration error, over ten bins of equal width."""
    bins = np.minimum(confidence * 10, 9).astype(int)
    return np.abs(np.bincount(bins, confidence - is_correct)).sum() / len(confidence)


def predict_baseline(name: str, reference: Cells, query: anndata.AnnData, genes: list[str]) -> pd.DataFrame:
    """Normalize within the panel and z-score each data set separately, the usual correction for platform."""
    counts = reference.counts[:, pd.Index(reference.names).get_indexer(genes)], query[:, genes].X
    train, test = (standardize(normalize_within_panel(values.T.toarray())) for values in counts)
    with warnings.catch_warnings(action="ignore"):
        model = BASELINES[name]().fit(train, reference.labels)
    probabilities = model.predict_proba(test)
    nearest = model.classes_[probabilities.argmax(axis=1)]
    return pd.DataFrame({"nearest_type": nearest, "confidence": probabilities.max(axis=1)})


def measure_pair(pair: Pair, data_directory: Path | None) -> list[dict[str, str]]:
    """Return a table row for a label-free marker panel, and one for all shared variable genes."""
    query = load_mapped(pair.query, data_directory)
    reference, truth = load_reference(pair, query, data_directory), query.obs["cell_type"].to_numpy(str)
    is_shared = np.isin(truth, reference.labels)
    is_absent, rows = ~is_shared & (truth != AMBIGUOUS), []
    for panel in (selectors.cluster_markers(replace(reference, labels=None), size=PANEL_SIZE), None):
        result = annotate(reference, query, panel)
        predictions = {"`annotate`": result.cells}
        predictions |= {name: predict_baseline(name, reference, query, result.genes) for name in BASELINES}
        is_unknown = result.cells["label"].to_numpy() == "unknown"
        row = {
            "Reference → query": f"{pair.reference} → {pair.query.removeprefix('spatial_')}",
            "Genes": f"{len(result.genes):,}",
            "Unknown, shared": f"{100 * is_unknown[is_shared].mean():.0f}",
            "Unknown, absent": ", ".join(
                f"{100 * is_unknown[truth == name].mean():.0f} ({name})"
                for name in np.unique(truth[is_absent])
            ),
        }
        for name, table in predictions.items():
            is_correct = (table["nearest_type"].to_numpy() == truth)[is_shared]
            error = compute_calibration_error(table["confidence"].to_numpy()[is_shared], is_correct)
            row[name] = f"{100 * is_correct.mean():.0f} / {100 * error:.0f}"
        rows.append(row)
    return rows


def main(data_directory: Path | None = None, page: Path | None = None) -> None:
    """Print the table of docs/evaluation.md.

    Parameters
    ----------
    data_directory
        A local copy of the data sets. By default they are downloaded.
    page
        A Markdown file in which to replace the table.
    """
    with threadpool_limits(1):
        table = pd.DataFrame([row for pair in PAIRS for row in measure_pair(pair, data_directory)])
    publish_passage(
        "Label transfer, in percent:\n\n", table.to_markdown(index=False, disable_numparse=True), page
    )


if __name__ == "__main__":
    tyro.cli(main)

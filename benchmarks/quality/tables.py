"""The tables of docs/quality.md. Each is a function of an `ExperimentRunner`."""

import pandas as pd

from ..papers.harness import ExperimentRunner
from .jobs import (
    BATCH_COLUMNS,
    RELEASE_VARIANT,
    VARIANTS,
    run_genepanel,
    run_leiden_markers,
    run_with_batches,
)

SUITE = [
    *("adam_kidney", "baron_mouse1", "baron_mouse2", "cao", "gayoso_spleen_lymph_cite", "han_bladder_2100"),
    *(
        "kang_ifnb",
        "litvinukova_heart",
        "pbmc3k",
        "romanov_hypothalamus",
        "saunders_hippocampus",
        "zheng_pbmc_facs",
    ),
]
SPATIAL = ["spatial_merfish_hypothalamus", "spatial_seqfish_embryo", "spatial_starmap_visp"]
SMALL = ["cellbench_3cl_2protocols", "darmanis_420", "engel", "goolam"]
PAPER = ["baron_mouse1", "baron_mouse2", "cao", "engel"]
SUITE_SIZES, SPATIAL_SIZES = [20, 50, 100, 300], [20, 50]
MEASURES = {
    "seurat_nmi": "Seurat NMI",
    "leiden_nmi": "Leiden NMI",
    "accuracy": "accuracy",
    "macro_f1": "macro-F1",
}


def tabulate_suite(runner: ExperimentRunner) -> pd.DataFrame:
    return _summarize(_run_with_baseline(runner, "suite", SUITE, SUITE_SIZES), "size")


def tabulate_measures(runner: ExperimentRunner) -> pd.DataFrame:
    rows = _run_with_baseline(runner, "suite", SUITE, SUITE_SIZES, [50])
    names = {
        f"{view}_{key}": f"{view}: {name}" for view in ("ideal", "assay") for key, name in MEASURES.items()
    }
    return _format(
        rows.groupby("method", sort=False)[list(names)].mean().rename(columns=names).T.rename_axis("measure")
    )


def tabulate_sets(runner: ExperimentRunner) -> pd.DataFrame:
    rows = _run_with_baseline(runner, "suite", SUITE, SUITE_SIZES, [50])
    return _format(rows.pivot_table("mean", "dataset", "method", sort=False))


def tabulate_spatial(runner: ExperimentRunner) -> pd.DataFrame:
    rows = pd.concat(
        _run_with_baseline(runner, protocol, SPATIAL, SPATIAL_SIZES) for protocol in ("spatial", "pilot")
    )
    rows["method"] += rows["protocol"].map({"spatial": "", "pilot": ", with a pilot"})
    rows["dataset"] = rows["dataset"].str.split("_").str[1]
    by_set = _format(rows[rows["size"] == 50].pivot_table("mean", "method", "dataset", sort=False))
    return _summarize(rows, "size").join(by_set.add_suffix(", 50 genes"))


def tabulate_ablations(runner: ExperimentRunner) -> pd.DataFrame:
    rows = pd.concat(
        _run(runner, protocol, datasets, [50], list(VARIANTS), seed_count=1)
        for protocol, datasets in (("suite", SUITE), ("spatial", SPATIAL))
    )
    table = rows.pivot_table("mean", "method", "protocol", sort=False)
    means = rows.groupby("method").mean(numeric_only=True)
    for name, pattern in (("NMI", "(ideal|assay)_.*_nmi"), ("macro-F1", "(ideal|assay)_macro_f1")):
        table.insert(len(table.columns) - 1, f"suite: {name}", means.filter(regex=pattern).mean(axis=1))
    return _format(table)


def tabulate_training(runner: ExperimentRunner) -> pd.DataFrame:
    return _summarize(_run(runner, "suite", SUITE, [50], ["default", "no training"]), "size")


def tabulate_small_sets(runner: ExperimentRunner) -> pd.DataFrame:
    rows = _run_with_baseline(runner, "all_cells", SMALL, [50])
    table = rows.pivot_table("seurat_nmi", "method", "dataset", sort=False)
    return _format(table.assign(mean=table.mean(axis=1)))


def tabulate_paper(runner: ExperimentRunner) -> pd.DataFrame:
    rows = _run(runner, "all_cells", PAPER, [None], ["default", "no assay model", RELEASE_VARIANT])
    table = rows.pivot_table("seurat_nmi", "method", "dataset", sort=False)
    sizes = rows.groupby("method")["genes"].agg(lambda genes: f"{genes.min()} to {genes.max()}")
    means = {"mean": table.mean(axis=1), "all four measures": rows.groupby("method")["mean"].mean()}
    return _format(table.assign(**means)).assign(genes=sizes)


def tabulate_batches(runner: ExperimentRunner) -> pd.DataFrame:
    seeds = runner.get_seeds(3)
    rows = runner.run_jobs(run_with_batches, dataset=list(BATCH_COLUMNS), seed=seeds, batch_key=[False, True])
    return _format(rows.drop(columns="seed").groupby(["dataset", "batch_key"], sort=False).mean())


def _run(
    runner: ExperimentRunner,
    protocol: str,
    datasets: list[str],
    sizes: list,
    methods: list[str],
    seed_count: int = 3,
) -> pd.DataFrame:
    seeds = runner.get_seeds(seed_count)
    return runner.run_jobs(
        run_genepanel, protocol=[protocol], dataset=datasets, size=sizes, seed=seeds, method=methods
    )


def _run_with_baseline(
    runner: ExperimentRunner,
    protocol: str,
    datasets: list[str],
    sizes: list[int],
    shown_sizes: list[int] | None = None,
) -> pd.DataFrame:
    ours = _run(runner, protocol, datasets, shown_sizes or sizes, ["default"]).assign(method="genepanel")
    baseline = runner.run_jobs(run_leiden_markers, protocol=[protocol], dataset=datasets, sizes=[sizes])
    return pd.concat([ours, baseline[baseline["size"].isin(shown_sizes or sizes)]])


def _summarize(rows: pd.DataFrame, column: str) -> pd.DataFrame:
    """Means over the data sets, with their standard deviation over the seeds where there are several."""
    by_seed = (
        rows.groupby(["method", column, "seed"], sort=False)["mean"]
        .mean()
        .groupby(["method", column], sort=False)
    )
    cells = by_seed.mean().map("{:.1f}".format) + by_seed.std().map(
        lambda sd: "" if pd.isna(sd) else f" ± {sd:.1f}"
    )
    return cells.unstack(sort=False).add_suffix(" genes")


def _format(table: pd.DataFrame) -> pd.DataFrame:
    return table.map("{:.1f}".format)


TABLES = {
    name.removeprefix("tabulate_"): function
    for name, function in dict(globals()).items()
    if name.startswith("tabulate_")
}

"""The RiGPS paper's ablations and sweeps. Each variant overrides some settings of a preset."""

import pandas as pd

from genepanel_agents import preset_settings

from .harness import ExperimentRunner, register_experiment
from .rigps_jobs import PRESETS, REPEAT_COUNT, add_scores, run_baseline, train_presets

DATASETS = {"paper": ["engel"], "default": ["engel", "baron_mouse1"]}
"""Small data sets, and fewer for the slower preset."""
SWEEP_DATASET = "baron_mouse1"
SWEEP_VALUES = [0.1, 0.3, 0.5, 0.7, 1.0]
UNFILTERED_GENE_COUNTS = {"paper": 500, "default": 1500}
"""Candidates without the pre-filter: the most autocorrelated genes, since agents are limited to 5,000."""


def report_variants(runner: ExperimentRunner, runs: pd.DataFrame) -> None:
    rows = add_scores(runner, runs)
    means = rows.groupby(["preset", "dataset", "method"], sort=False)[["nmi", "ari", "genes"]].mean()
    runner.add_table(means, decimals=1)
    with runner.add_figure(1, rows["preset"].nunique()) as axes:
        for ax, (preset, group) in zip(axes[0], rows.groupby("preset", sort=False), strict=True):
            bars = group.pivot_table("nmi", "method", "dataset", sort=False)
            bars.plot.barh(ax=ax, title=preset, xlabel="NMI", ylabel="", xlim=(0, 100)).invert_yaxis()


@register_experiment
def rigps_ablation(runner: ExperimentRunner) -> None:
    """Without injection (-k), the pre-filter (-f) or learning (-r), and with all genes (-a)."""
    seeds, runs = runner.get_seeds(REPEAT_COUNT), []
    for preset in PRESETS:
        variants = {
            "full": {},
            "-k": {"prior_methods": ()},
            "-f": {"prefilter_methods": (), "max_screened_genes": UNFILTERED_GENE_COUNTS[preset]},
        }
        trained = train_presets(runner, DATASETS[preset], seeds, [preset], variants)
        full = trained[trained["method"] == "full"]
        all_genes = runner.run_jobs(run_baseline, dataset=DATASETS[preset], method=["all_genes"], seed=seeds)
        runs += [trained, full.assign(method="-r", panel=full["prefiltered"])]
        runs.append(all_genes.assign(method="-a", preset=preset))
    report_variants(runner, pd.concat(runs))


@register_experiment
def rigps_voters(runner: ExperimentRunner) -> None:
    """The default preset's pre-filter with one, three and all five of the paper's methods, and its own."""
    variants = {
        "forest": {"prefilter_methods": ("random_forest",)},
        "forest, SVM, RFE": {"prefilter_methods": ("random_forest", "svm", "rfe")},
        "all five": {"prefilter_methods": preset_settings("paper").prefilter_methods},
        "default": {},
    }
    report_variants(
        runner,
        train_presets(runner, DATASETS["default"], runner.get_seeds(REPEAT_COUNT), ["default"], variants),
    )


@register_experiment
def rigps_priors(runner: ExperimentRunner) -> None:
    """The default preset with one, two and all three of the paper's prior methods, and its own."""
    variants = {
        "CellBRF": {"prior_methods": ("cellbrf",)},
        "CellBRF, geneBasis": {"prior_methods": ("cellbrf", "gene_basis")},
        "all three": {"prior_methods": preset_settings("paper").prior_methods},
        "default": {},
    }
    report_variants(
        runner,
        train_presets(runner, DATASETS["default"], runner.get_seeds(REPEAT_COUNT), ["default"], variants),
    )


@register_experiment
def rigps_sensitivity(runner: ExperimentRunner) -> None:
    """NMI (x100) and panel size as alpha or lambda varies, with the default preset on baron_mouse1."""
    seeds = runner.get_seeds(REPEAT_COUNT)
    with runner.add_figure(1, 2) as axes:
        for ax, field in zip(axes[0], ("alpha", "parsimony_lambda"), strict=True):
            variants = {value: {field: value} for value in SWEEP_VALUES}
            rows = add_scores(runner, train_presets(runner, [SWEEP_DATASET], seeds, ["default"], variants))
            curve = rows.groupby("method")[["nmi", "ari", "genes"]].mean().rename_axis(field)
            runner.add_table(curve, decimals=1)
            curve[["nmi", "genes"]].plot(ax=ax, marker="o", ylim=(0, None))

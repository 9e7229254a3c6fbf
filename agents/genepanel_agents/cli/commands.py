"""The commands. Each signature defines its command line, and each docstring its help."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Annotated, Any, Literal

from tyro.conf import FlagCreatePairsOff, Positional, arg

import genepanel_agents
import genepanel_env
from genepanel_env.settings import DataSettings, ProblemSettings, extract_settings, format_option
from genepanel_env.settings.data import DecimalMark, GeneAxis, Scale

from .. import runs
from ..runs.directory import claim_empty_directory, claim_numbered_directory
from ..runs.options import Classifier, RunOptions
from ..settings import Settings
from .option_groups import GROUP_DESCRIPTIONS
from .parsing import UsageError

Inputs = Positional[Annotated[tuple[Path, ...], arg(metavar="DATA")]]
Flag = FlagCreatePairsOff[bool]
Preset = Literal["default", "paper"]
REPORT_DESIGN_FIELDS = (
    *("base_panel", "include", "allow_absent", "exclude", "allowed", "allow_categories"),
    *("min_expression", "max_expression", "max_crowding", "pilot"),
)


def train(
    data: Inputs = (),
    *,
    preset: Preset = "default",
    settings: Annotated[Settings, *GROUP_DESCRIPTIONS],
    options: RunOptions,
    command_line: str,
) -> None:
    """Select a panel, without labels. For example: genepanel train cells.h5ad --size 50 --out run

    Parameters
    ----------
    data
        An expression matrix (.h5ad, Zarr, 10x, .loom, .rds, CSV and more), or a saved problem (.npz).
        Several matrices are batches. With none, the demo data is used.
    preset
        The default values of the other options.
    """
    directory = runs.train(data or None, settings, options, command=command_line)
    record = directory.read_record()
    gene_count = record["data"].get("genes_read", record["data"]["candidates"])
    order_size = record.get("order_size", record["size"])  # Format 1 has only `size`.
    purpose = ", to add to the base panel" if record["settings"]["base_panel"] else ""
    steps = f"{record['steps_done']} step{'' if record['steps_done'] == 1 else 's'}"
    if record["steps_done"] < record["settings"]["steps"]:
        steps += " (converged)"
    print(f"\nSelected {order_size:,} of {gene_count:,} genes in {steps}{purpose}.")
    for name, path in (
        ("Panel", directory.panel_file),
        ("Report", directory.report_file),
        ("Curves", directory.tensorboard_directory),
    ):
        if path.exists():
            print(f"  {name:8}{path}")
    print(record["estimate"]["verdict"])


def evaluate(
    data: Positional[Annotated[Path, arg(metavar="DATA")]],
    panels: Positional[Annotated[tuple[str, ...], arg(metavar="PANEL")]],
    *,
    classifiers: tuple[Classifier, ...] = ("mlp", "scda"),
    skip_unknown: Flag = False,
    out: Path | None = None,
    settings: Annotated[Settings, "seed", "input", "assay"],
) -> None:
    """Score gene lists by clustering and classification, against --labels or else pseudo-labels.

    Parameters
    ----------
    data
        The expression matrix to score on.
    panels
        Gene list files, such as panel.csv, or the gene names of one panel.
    classifiers
        The classifiers to train on each panel.
    skip_unknown
        Warn about genes that are not in the data, and score the others.
    out
        A new or empty directory for the tables, as CSV files.
    """
    if not panels:
        raise UsageError("evaluate requires a PANEL after DATA: a gene list file, or gene names")
    with _claim_optional_directory(out):
        result = genepanel_env.evaluation.evaluate(
            data,
            panels,
            classifiers=classifiers,
            skip_unknown=skip_unknown,
            settings=extract_settings(settings, DataSettings),
            assay=settings.reward,
            seed=settings.seed,
        )
        _output_result(result, out)


def compare(
    data: Inputs = (),
    *,
    methods: tuple[str, ...] | None = None,
    classifiers: tuple[Classifier, ...] = ("mlp", "scda"),
    out: Path | None = None,
    preset: Preset = "default",
    settings: Annotated[Settings, *GROUP_DESCRIPTIONS],
) -> None:
    """Compare genepanel with other methods at one --size. --labels is used only for scoring.

    Parameters
    ----------
    data
        The expression matrix to select from and score on. With none, the demo data is used.
    methods
        The other methods, such as seurat_v3 hrg cellbrf random_genes. By default, ten.
    classifiers
        The classifiers to train on each panel.
    out
        A new or empty directory for the tables and the panels, as CSV files.
    preset
        The default values of genepanel's options.
    """
    if settings.base_panel:
        raise UsageError("compare does not take --base-panel, which the other methods cannot use")
    if settings.size is None:
        raise UsageError("compare requires --size, the number of genes that each method selects")
    with _claim_optional_directory(out):
        result = genepanel_env.evaluation.compare(
            data or None,
            settings.size,
            extra={"genepanel": genepanel_agents.as_selector(settings)},
            methods=genepanel_env.evaluation.BASELINES if methods is None else methods,
            classifiers=classifiers,
            settings=extract_settings(settings, DataSettings),
            assay=settings.reward,
            seed=settings.seed,
        )
        _output_result(result, out)


def annotate(
    reference: Positional[Annotated[Path, arg(metavar="REFERENCE")]],
    query: Positional[Annotated[Path, arg(metavar="QUERY")]],
    *,
    panel: tuple[str, ...] = (),
    skip_unknown: Flag = False,
    out: Path | None = None,
    threshold: float = 0.0,
    max_distance: float = 1.0,
    query_layer: str | None = None,
    query_modality: str | None = None,
    query_scale: Scale | None = None,
    query_genes_in: GeneAxis | None = None,
    query_decimal: DecimalMark | None = None,
    settings: Annotated[Settings, "seed", "input"],
) -> None:
    """Transfer the reference's --labels to the query's cells, using a panel's genes.

    Parameters
    ----------
    reference
        Cells of known types. The input options apply to it.
    query
        Cells to label. It needs only the panel's genes.
    panel
        A gene list file, or gene names. By default, 2,000 variable genes that both inputs have.
    skip_unknown
        Warn about genes that are not in the reference, and use the others.
    out
        A new or empty directory for labels.csv. By default a new one under runs/.
    threshold
        Label cells with a lower confidence as unknown.
    max_distance
        Label cells with a larger distance from the reference as unknown. inf disables this test.
    query_layer
        --layer, for the query.
    query_modality
        --modality, for the query.
    query_scale
        --scale, for the query.
    query_genes_in
        --genes-in, for the query.
    query_decimal
        --decimal, for the query.
    """
    with claim_empty_directory(out) if out else claim_numbered_directory("labels") as directory:
        result = genepanel_env.evaluation.annotate(
            reference,
            query,
            panel or None,
            threshold=threshold,
            max_distance=max_distance,
            skip_unknown=skip_unknown,
            settings=extract_settings(settings, DataSettings),
            query_settings=DataSettings(
                layer=query_layer,
                modality=query_modality,
                scale=query_scale,
                genes_in=query_genes_in,
                decimal=query_decimal,
                genome=settings.genome,
                nomenclature=settings.nomenclature,
            ),
            seed=settings.seed,
        )
        _output_result(result, directory)


def report(
    run_directory: Positional[Annotated[Path | None, arg(metavar="DIR")]] = None,
    *,
    data: tuple[Path, ...] = (),
    panel: tuple[str, ...] = (),
    out: Path | None = None,
    xenium_reference: Flag = False,
    settings: Annotated[Settings, *REPORT_DESIGN_FIELDS, "seed", "input", "assay"],
    command_line: str,
) -> None:
    """Write the report and order lists for a run directory, or for any gene lists with --data and --panel.

    Parameters
    ----------
    run_directory
        The directory of a run. It takes only --gene-ids, --xenium-reference and --data.
    data
        With --panel, the expression matrix to score on. With DIR, the run's input if it has moved.
    panel
        Gene list files, or one list's gene names. Several files get a subdirectory each, and a comparison.
    out
        With --panel, a new or empty output directory. By default a new one under runs/.
    xenium_reference
        Also write the reference files for the Xenium Panel Designer, which reads the expression matrix.
    """
    if run_directory is not None:
        names = [name for name, value in {"panel": panel, "out": out}.items() if value]
        if names := names + sorted(settings.explicit_names - {"gene_ids"}):
            raise UsageError(f"{format_option(names[0])} does not apply to the run directory {run_directory}")
        paths = runs.remake_report(
            run_directory, gene_ids=settings.gene_ids, reference=xenium_reference, data=data
        )
    elif data and panel:
        with claim_empty_directory(out) if out else claim_numbered_directory("report") as directory:
            paths = genepanel_env.report.write_panel_reports(
                data,
                panel,
                directory,
                extract_settings(settings, ProblemSettings),
                reward=settings.reward,
                command=command_line,
                xenium_reference=xenium_reference,
            )
    else:
        raise UsageError("report requires a run directory, or both --data and --panel")
    for path in paths:
        print(f"Wrote {path}")


def _claim_optional_directory(path: Path | None) -> AbstractContextManager:
    return nullcontext() if path is None else claim_empty_directory(path)


def _output_result(result: Any, directory: Path | None) -> None:
    """Save before printing, so that a closed pipe loses nothing."""
    if directory is not None:
        result.save(directory)
    print(result)
    if directory is not None:
        print(f"\nThe tables are in {directory}")

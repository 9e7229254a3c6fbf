"""Settings of a problem: its constraints, and how its candidates and reference are prepared."""

from dataclasses import dataclass
from os import fspath
from typing import Literal

from ..errors import InputError
from .assay import AssaySettings
from .data import DataSettings
from .validation import check_choices, check_integers, check_ranges, to_string_tuple

MAX_AGENTS = 5000
MAX_SIZE = 1000
INITIAL_PANEL_SIZE = 50
"""Size at which the search starts when the panel size is not fixed."""

PrefilterMethod = Literal["random_forest", "svm", "rfe", "gene_basis", "kbest"]
PriorMethod = Literal["forward", "markers", "cellbrf", "gene_basis", "hrg"]
GeneCategory = Literal[
    "mitochondrial", "ribosomal", "spike-in", "ubiquitous", "stress", "sex-specific", "pseudogene", "unnamed"
]
SelectorPreset = Literal["quick", "published"]
PseudoLabelMethod = Literal["consensus", "louvain"]
LIST_FIELDS = (
    *("base_panel", "include", "exclude", "allowed", "allow_categories", "priority_types", "distinguish"),
    *("prior", "prior_methods", "prefilter_methods"),
)


@dataclass(frozen=True, kw_only=True)
class ProblemSettings(AssaySettings, DataSettings):
    """The constraints on a panel, and how the candidates and the reference are prepared."""

    size: int | None = None
    """Number of genes in the panel, including those of --include. If unset, the parsimony term decides."""
    base_panel: tuple[str, ...] = ()
    """Genes that are measured but not ordered, such as a vendor's panel: names, IDs or files."""
    add: int | None = None
    """Number of genes to add to --base-panel, including those of --include."""
    include: tuple[str, ...] = ()
    """Genes that the panel must contain: names, IDs or files."""
    allow_absent: bool = False
    """Order --include genes that the data lacks, such as EGFP, instead of raising an error."""
    exclude: tuple[str, ...] = ()
    """Genes that must not be selected: names, IDs, files, or patterns such as 'HLA-*'."""
    allowed: tuple[str, ...] = ()
    """The only genes that may be selected: names, IDs, files or patterns."""
    allow_categories: tuple[GeneCategory, ...] = ()
    """Categories of genes to make eligible. By default, all of them are excluded."""
    min_expression: float | None = None
    """A selected gene must reach this mean in some population, in counts per 10,000."""
    max_expression: float | None = None
    """A selected gene must not exceed this mean in any population, in counts per 10,000."""
    max_crowding: float | None = None
    """The sum of the panel's means must not exceed this in any population, in counts per 10,000."""
    min_markers: int = 0
    """Minimum number of markers in the panel for each population."""
    priority_types: tuple[str, ...] = ()
    """Types of --labels, or cluster numbers, that matter more than the others."""
    distinguish: tuple[str, ...] = ()
    """Pairs of types or clusters that must be told apart: A B, or A B C D for two pairs."""
    priority_weight: float = 1.0
    """Weight of --priority-types and --distinguish, relative to all populations together."""
    pilot: str | None = None
    """Unlabeled cells from the real assay with more genes. It shows which genes work in that assay."""
    prior: tuple[str, ...] = ()
    """Files of genes that are likely to be useful. They are injected as priors, and need not be selected."""
    assay_model: bool = True
    """Score genes on simulated assay counts, normalized within the panel, instead of on the input values."""
    prior_methods: tuple[PriorMethod, ...] = ("forward", "markers")
    """Methods whose panels are injected as priors."""
    prefilter_methods: tuple[PrefilterMethod, ...] = ("kbest",)
    """Methods whose weighted scores select the candidates. If empty, every screened gene is a candidate."""
    selector_preset: SelectorPreset = "quick"
    """Run those methods with fast settings on a sample of cells, or with their published settings."""
    max_screened_genes: int | None = 1500
    """Number of genes given to those methods: the top markers, then by Moran's I. If None, all."""
    extra_candidates: int = 350
    """Minimum number of candidates beyond the panel size."""
    pseudo_label_method: PseudoLabelMethod = "consensus"
    """A consensus of many clusterings, or the paper's single Louvain clustering."""
    holdout: float = 0.1
    """Fraction of the cells that is hidden from the selection."""
    seed: int = 0
    """Random seed. The same seed gives the same result."""

    def __post_init__(self) -> None:
        DataSettings.__post_init__(self)
        AssaySettings.__post_init__(self)
        for name in LIST_FIELDS:
            values = getattr(self, name)
            if name in ("priority_types", "distinguish") and not isinstance(values, str):
                values = [str(value) for item in values for value in _to_list(item)]
            object.__setattr__(self, name, to_string_tuple(values))
        if self.pilot is not None:
            object.__setattr__(self, "pilot", fspath(self.pilot))
        check_choices(self, allow_categories=GeneCategory, prior_methods=PriorMethod)
        check_choices(self, prefilter_methods=PrefilterMethod, selector_preset=SelectorPreset)
        check_choices(self, pseudo_label_method=PseudoLabelMethod)
        check_integers(
            self, size=(1, MAX_SIZE), add=(1, MAX_SIZE), min_markers=(0, MAX_SIZE), seed=(0, 2**31)
        )
        check_integers(self, max_screened_genes=(1, None), extra_candidates=(0, 3000))
        check_ranges(self, holdout=(0, 0.5), min_expression=(0, None), max_expression=(0, None))
        check_ranges(self, max_crowding=(0, None), priority_weight=(0, None))
        self._check_combinations()

    @property
    def order_size(self) -> int | None:
        """Number of genes to order: `add` with a base panel, otherwise `size`. None if it is not fixed."""
        return self.add if self.base_panel else self.size

    def _check_combinations(self) -> None:
        if self.max_expression is not None and (self.min_expression or 0) > self.max_expression:
            raise InputError(
                f"--min-expression ({self.min_expression:g})"
                f" is above --max-expression ({self.max_expression:g})"
            )
        if self.base_panel and self.size is not None:
            raise InputError(f"--size ({self.size}) does not apply with --base-panel: use --add")
        if self.add is not None and not self.base_panel:
            raise InputError(f"--add ({self.add}) needs --base-panel: without one, use --size")
        if len(self.distinguish) % 2:
            raise InputError(f"--distinguish takes pairs of types, not {' '.join(self.distinguish)}")


def _to_list(item: object) -> list:
    """In Python, a pair of types may be a tuple, and a cluster number an integer."""
    return list(item) if isinstance(item, tuple | list) else [item]

"""Settings of the assay model."""

from dataclasses import dataclass

from .validation import check_booleans, check_ranges


@dataclass(frozen=True, kw_only=True)
class AssaySettings:
    """How a targeted assay measures the cells of the reference."""

    assay_model: bool = False
    """Score genes on simulated assay counts, normalized within the panel, instead of on the input values."""
    assay_molecules: float = 1500.0
    """Molecules that the assay would detect in the median cell if it targeted every gene."""
    assay_efficiency_sd: float = 0.5
    """Standard deviation of the log of a gene's detection efficiency."""
    assay_spillover: float = 0.2
    """Fraction of the detected molecules that segmentation assigns to another cell."""
    assay_background: float = 0.15
    """Mean false counts for each gene and cell."""

    def __post_init__(self) -> None:
        check_booleans(self)  # Including the fields of subclasses.
        check_ranges(self, assay_molecules=(1, 1e6), assay_efficiency_sd=(0, 3))
        check_ranges(self, assay_spillover=(0, 0.5), assay_background=(0, 100))

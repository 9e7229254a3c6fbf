"""Settings of the reward."""

from dataclasses import dataclass, replace
from typing import Literal, Self

from .assay import AssaySettings
from .validation import check_choices, check_integers, check_ranges

MIN_SIZE_WITHOUT_DISCRIMINANT = 100
"""From this size, the discriminant term costs up to a clustering, and does not improve the panel."""


@dataclass(frozen=True, kw_only=True)
class RewardSettings(AssaySettings):
    """The reward: alpha * (NMI + the weighted coverage and discriminant terms) + (1 - alpha) * parsimony."""

    alpha: float = 0.5
    """Weight of the panel's quality, against its parsimony."""
    parsimony_lambda: float = 0.7
    """Lambda in parsimony = (candidates - selected) / (candidates + lambda * selected)."""
    reading: Literal["A", "B"] = "A"
    """NMI of the panel's clusters with the reference (A), or with each of its genes, binned (B)."""
    coverage_weight: float | None = 0.0
    """Weight of the variance of all populations that the panel explains. None: the default of train."""
    discriminant_weight: float | None = 0.0
    """Weight of the correct population's posterior, which protects rare ones. None: the default of train."""
    subsample: float = 0.7
    """Fraction of the cells that an episode draws."""
    max_subsample: int | None = 1200
    """Maximum number of cells that an episode draws. None, with --subsample 1, uses all."""
    within_panel: bool = False
    """Normalize depth over the panel's genes alone. The assay model always does."""
    thinning: float = 1.0
    """Fraction of the molecules that each episode keeps. With the assay model, of those that it detects."""

    def __post_init__(self) -> None:
        AssaySettings.__post_init__(self)
        check_choices(self, reading=Literal["A", "B"])
        check_integers(self, max_subsample=(10, None))
        check_ranges(self, alpha=(0, 1), parsimony_lambda=(0, None), coverage_weight=(0, None))
        check_ranges(self, discriminant_weight=(0, None), subsample=(0.01, 1), thinning=(0.001, 1))

    def get_weights(self, size: int | None) -> dict[str, float]:
        """Return the weights of the "coverage" and "discriminant" terms, with defaults in place of None.

        Parameters
        ----------
        size
            The number of genes to order, or None if the parsimony term decides it.
        """
        coverage, discriminant = self.coverage_weight, self.discriminant_weight
        if coverage is None:
            coverage = 0.5 if size is None else 1.25
        if discriminant is None:
            discriminant = 2.5 if size is None or size < MIN_SIZE_WITHOUT_DISCRIMINANT else 0.0
        return {"coverage": coverage, "discriminant": discriminant}

    def resolve_weights(self, size: int | None) -> Self:
        """Return a copy in which each weight that is None has its default.

        Parameters
        ----------
        size
            The number of genes to order, or None if the parsimony term decides it.
        """
        weights = self.get_weights(size)
        return replace(self, coverage_weight=weights["coverage"], discriminant_weight=weights["discriminant"])


def get_assay_reward_settings(size: int | None) -> RewardSettings:
    """Return the default reward of `train`.

    Parameters
    ----------
    size
        The number of genes to order, or None if the parsimony term decides it.
    """
    return RewardSettings(
        assay_model=True,
        alpha=0.6,
        coverage_weight=None,
        discriminant_weight=None,
        subsample=0.8,
        max_subsample=1200,
    ).resolve_weights(size)

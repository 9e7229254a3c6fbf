"""The prepared, read-only problem that environments share, and its file format."""

from collections.abc import Collection, Set
from dataclasses import asdict, dataclass, field
from functools import cached_property
from os import PathLike
from typing import IO, Any, Self

import numpy as np
import pandas as pd

from ..errors import InputError
from ..settings import ProblemSettings
from ..settings.migration import migrate_settings
from ..utils.files import open_archive, write_archive
from .constraints import Constraints, build_constraints

FORMAT_VERSION = 2
PILOT_PREFIX = "pilot_"


@dataclass(frozen=True, eq=False)
class Pilot:
    """Cells of the real assay, with the genes and populations of a `Problem`."""

    counts: np.ndarray
    """Shape `(n_genes, n_pilot_cells)`. Genes that the pilot did not measure are simulated."""
    depth: np.ndarray
    """Each cell's total over the pilot's genes."""
    references: np.ndarray
    """The reference labels transferred to these cells, of shape `(n_levels, n_pilot_cells)`."""
    targets: np.ndarray
    """Targets of the coverage term, of shape `(n_pilot_cells, n_targets)`."""
    subpopulations: np.ndarray
    """Each cell's cluster on the pilot's own genes."""
    base_components: np.ndarray = field(default_factory=lambda: np.zeros((0, 0), np.float32))
    """As in `Problem`, for these cells."""
    base_totals: np.ndarray = field(default_factory=lambda: np.zeros(0, np.float32))
    """As in `Problem`, for these cells."""

    @property
    def search_cells(self) -> np.ndarray:
        """Indices of all cells."""
        return np.arange(len(self.depth))


@dataclass(frozen=True, eq=False, repr=False)
class Problem:
    """All inputs of a search. `prepare` creates one.

    Its genes are the candidates, one for each agent, then the fixed genes: those of `include`, then those of
    `base_panel`. A panel is a boolean mask over the candidates, and always contains the fixed genes.
    """

    settings: ProblemSettings
    """The settings that it was prepared with."""
    genes: pd.DataFrame
    """`name`, `symbol`, `id`, the input's `column`, `origin`, `fixed`, `mean_count`, `detected` and, for
    `min_markers`, `marked_population`."""
    log: np.ndarray
    """Log-normalized values, of shape `(n_genes, n_cells)`."""
    counts: np.ndarray
    """Values on a linear scale, of shape `(n_genes, n_cells)`."""
    depth: np.ndarray
    """Each cell's total over all genes of the input."""
    expression: np.ndarray
    """Mean counts per 10,000, of shape `(n_genes, n_populations)`."""
    references: np.ndarray
    """Reference labels of shape `(n_levels, n_cells)`. The first level is the finest: the populations."""
    populations: np.ndarray
    """Each population's name."""
    targets: np.ndarray
    """Targets of the coverage term, of shape `(n_cells, n_targets)`."""
    embedding: np.ndarray
    """Principal components of all genes, of shape `(n_cells, n_components)`."""
    held_out: np.ndarray
    """A mask of the cells that are hidden from the pre-filter, the priors and the reward."""
    rows: np.ndarray
    """Each cell's row in the input."""
    priors: dict[str, np.ndarray]
    """For each prior, the indices of its candidates, best first."""
    summary: dict[str, Any]
    """What was read, dropped and detected, as JSON values."""
    batch: np.ndarray | None = None
    """Each cell's batch index, if the input has batches."""
    subpopulations: np.ndarray | None = None
    """Each cell's cluster at a finer resolution than the pseudo-labels, which may merge related types."""
    contrasts: np.ndarray = field(default_factory=lambda: np.zeros((0, 0), np.float32))
    """For each prioritized type or pair, +1 and -1 at the populations to separate, and 0 at the others."""
    base_components: np.ndarray = field(default_factory=lambda: np.zeros((0, 0), np.float32))
    """For a large base panel, its principal components, of shape `(n_cells, n_components)`."""
    base_totals: np.ndarray = field(default_factory=lambda: np.zeros(0, np.float32))
    """For a large base panel, each cell's total over its genes."""
    pilot: Pilot | None = None
    """Cells of the real assay, if a pilot was given."""

    def __post_init__(self) -> None:
        for array in (*self._get_arrays().values(), *self.priors.values()):
            array.flags.writeable = False

    def __repr__(self) -> str:
        size = self.settings.order_size
        return f"Problem({self.n_candidates} candidates, {len(self.rows)} cells, size={size})"

    @cached_property
    def n_candidates(self) -> int:
        """Number of candidates, and so of agents."""
        return int((~self.genes["fixed"]).sum())

    @cached_property
    def explicit_gene_count(self) -> int:
        """Number of genes that `base_components` does not summarize. They come first."""
        return int((self.genes["origin"] != "base").sum()) if self.base_components.size else len(self.genes)

    @cached_property
    def constraints(self) -> Constraints:
        """The constraints on a panel."""
        included_count = int((self.genes["fixed"] & (self.genes["origin"] != "base")).sum())
        included_count += len(self.summary.get("absent_genes", {}).get("include", ()))
        marked = np.asarray(self.genes.get("marked_population", np.full(len(self.genes), -1)))
        return build_constraints(self.expression, marked, self.n_candidates, included_count, self.settings)

    @cached_property
    def search_cells(self) -> np.ndarray:
        """Indices of the cells that are not held out."""
        return np.flatnonzero(~self.held_out)

    @cached_property
    def population_weights(self) -> np.ndarray:
        """Each population's weight in the discriminant term: 1 unless it is prioritized."""
        weights = np.ones(len(self.populations))
        if self.contrasts.size:
            types, pairs = np.split(self.contrasts, [len(self.settings.priority_types)])
            is_prioritized = (types > 0).any(axis=0) | pairs.any(axis=0)
            weights[is_prioritized] += self.settings.priority_weight * len(weights) / is_prioritized.sum()
        return weights

    @cached_property
    def cache(self) -> dict[Any, Any]:
        """Values that are derived from the problem and from further settings, keyed by those settings."""
        return {}

    @property
    def labels(self) -> np.ndarray:
        """Each cell's population."""
        return self.references[0]

    @property
    def has_true_labels(self) -> bool:
        """Whether the populations are the user's labels."""
        return bool(self.settings.labels)

    def get_gene_indices(self, panel: np.ndarray) -> np.ndarray:
        """Return the rows of `genes` that a panel contains, including the fixed genes.

        Parameters
        ----------
        panel
            A mask of shape `(n_candidates,)`.
        """
        return np.concatenate([np.flatnonzero(panel), np.arange(self.n_candidates, len(self.log))])

    def names(self, panel: np.ndarray | Collection) -> list[str]:
        """Return the input's names of a panel's genes, including the fixed genes.

        Parameters
        ----------
        panel
            A mask of shape `(n_candidates,)`, or gene names.
        """
        return self.genes["name"].iloc[self.get_gene_indices(self.to_mask(panel))].tolist()

    def to_mask(self, genes: np.ndarray | Collection) -> np.ndarray:
        """Convert a panel to a boolean mask of shape `(n_candidates,)`.

        Parameters
        ----------
        genes
            Gene names, or a zero or one for each candidate.
        """
        expected = f"a panel must be gene names, or a zero or one for each of {self.n_candidates} candidates"
        try:
            values = np.asarray(list(genes) if isinstance(genes, Set) else genes)
        except ValueError as error:
            raise InputError(expected) from error
        if values.shape == (0,) or (values.size and isinstance(values.flat[0], str)):
            if unknown := sorted(set(map(str, values.flat)) - set(self.genes["name"])):
                raise InputError(f"not among the candidates: {', '.join(unknown[:10])}")
            return self.genes["name"].iloc[: self.n_candidates].isin(values.ravel()).to_numpy()
        if values.shape != (self.n_candidates,):
            actual = f"shape {values.shape}" if values.ndim else f"type {type(genes).__name__}"
            raise InputError(f"{expected}, not {actual}")
        panel = values == 1
        if np.count_nonzero(values != panel):
            raise InputError(f"a panel holds only zeros and ones, not {values[values != panel][0]}")
        return panel

    def prior_panel(self, name: str) -> np.ndarray:
        """Return a prior's genes as a mask, truncated or padded to satisfy the constraints.

        Parameters
        ----------
        name
            A key of `priors`.
        """
        if name not in self.priors:
            raise InputError(f"there is no prior {name!r} (priors: {', '.join(self.priors) or 'none'})")
        priority = np.zeros(self.n_candidates)
        priority[self.priors[name]] = np.arange(len(self.priors[name]), 0, -1)
        return self.constraints.choose(priority, priority > 0)

    def save(self, file: str | PathLike | IO[bytes]) -> None:
        """Write a NumPy .npz archive, without pickle.

        Parameters
        ----------
        file
            A path, or a binary file.
        """
        header = {
            "settings": asdict(self.settings),
            "genes": self.genes.to_dict("list"),
            "priors": {name: genes.tolist() for name, genes in self.priors.items()},
            "summary": self.summary,
        }
        write_archive(file, header, self._get_arrays(), format_version=FORMAT_VERSION, compress=True)

    @classmethod
    def load(cls, path: str | PathLike) -> Self:
        """Read a problem that this or an earlier release saved.

        Parameters
        ----------
        path
            A file of `save`.
        """
        with open_archive(path, "a saved problem", max_format_version=FORMAT_VERSION) as (header, archive):
            arrays: dict[str, Any] = dict(archive)
            pilot = {
                name.removeprefix(PILOT_PREFIX): arrays.pop(name)
                for name in list(arrays)
                if name.startswith(PILOT_PREFIX)
            }
            return cls(
                settings=ProblemSettings(**migrate_settings(header["settings"], header["format_version"])),
                genes=pd.DataFrame(header["genes"]),
                priors={name: np.array(genes, int) for name, genes in header["priors"].items()},
                summary=header["summary"],
                pilot=Pilot(**pilot) if pilot else None,
                **arrays,
            )

    def _get_arrays(self) -> dict[str, np.ndarray]:
        values = {name: getattr(self, name) for name in self.__dataclass_fields__}
        if self.pilot:
            values |= {PILOT_PREFIX + name: value for name, value in vars(self.pilot).items()}
        return {name: value for name, value in values.items() if isinstance(value, np.ndarray)}

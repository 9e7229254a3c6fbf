"""Match the genes that a user lists to the genes of the data."""

import fnmatch
import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from os import PathLike
from os.path import expanduser, isdir
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from ..errors import InputError
from ..utils.files import is_file
from .gene_categories import UNNAMED_SYMBOL
from .gene_ids import apply_nomenclature, read_nomenclature
from .gene_list_parser import SINGLE_NAME, GeneListParser, GeneQuery
from .genes import (
    EXCEL_DATE,
    GENOME_PREFIX,
    format_names,
    split_compound_name,
)

logger = logging.getLogger(__name__)

MAX_LISTED_NAMES = 10
FILE_NAME = re.compile(r"(?i)[/\\].*[a-z]|[a-z].*[/\\]|\.(csv|tsv|txt|tab|gz|list|lst|json|xlsx?|ods|h5ad)$")
GLOB = re.compile(r"[*?[]")

type GeneEntries = str | PathLike | Sequence[str | PathLike]


class AbsentGenesError(InputError):
    """The data lacks some listed genes."""


class GeneMatches(NamedTuple):
    """The result of `match_genes`."""

    columns: np.ndarray
    """Distinct row numbers of the gene table, in the order listed."""
    absent: pd.DataFrame
    """`name` (as listed), `symbol` and `id` of each distinct gene that the data lacks; "" if unknown."""


def read_gene_list(path: str | PathLike) -> list[str]:
    """Read the names in a gene list, without matching them to any data.

    To match a list, pass its path to `find_genes`, which uses the data's genes to tell genes from labels.

    Parameters
    ----------
    path
        A text file, an .xlsx workbook or a JSON file, such as panel.csv or a Xenium gene list.

    Returns
    -------
    list of str
        The names, in order.
    """
    return [query.name for query in GeneListParser(Path(path).expanduser(), None).parse()]


def find_genes(
    genes: pd.DataFrame,
    entries: GeneEntries,
    *,
    patterns: bool = False,
    option_name: str = "--include",
    missing: Literal["raise", "warn"] = "raise",
) -> np.ndarray:
    """Find listed genes in a gene table.

    Parameters
    ----------
    genes
        A gene table, such as `Cells.genes`.
    entries
        Paths of gene lists, or names, symbols and Ensembl IDs in any letter case.
    patterns
        If True, entries may be globs such as `HLA-*`, and a symbol that several genes share matches them all.
        If False, it matches the most detected of them.
    option_name
        The prefix of messages.
    missing
        Whether a gene that the table lacks raises InputError or is logged.

    Returns
    -------
    numpy.ndarray
        Distinct row numbers of `genes`, in the order listed.
    """
    index = GeneIndex(genes)
    columns, absent = _match_entries(index, entries, option_name, patterns)
    if absent:
        message = f"{option_name}: {index.describe_absent(absent)}"
        if missing == "raise":
            raise AbsentGenesError(message)
        logger.warning(message)
    return columns


def match_genes(
    genes: pd.DataFrame,
    entries: GeneEntries,
    *,
    option_name: str = "--include",
    nomenclature: str | PathLike | None = None,
) -> GeneMatches:
    """Split listed genes into those that a gene table has and those that it lacks.

    Parameters
    ----------
    genes
        A gene table, such as `Cells.genes`.
    entries
        Paths of gene lists, or names, symbols and Ensembl IDs in any letter case.
    option_name
        The prefix of messages.
    nomenclature
        A nomenclature table, which gives the absent genes their current symbols and their IDs.

    Returns
    -------
    GeneMatches
        The matched `columns`, and the `absent` genes.
    """
    index = GeneIndex(genes)
    columns, queries = _match_entries(index, entries, option_name, patterns=False)
    table = read_nomenclature(nomenclature) if nomenclature else None
    records, invalid_queries = [], []
    for query in queries:
        symbol, gene_id = _split_query(query)
        if table and not gene_id and (candidates := table.aliases.get(symbol.upper())):
            if len(candidates) > 1:
                raise _make_ambiguity_error(option_name, symbol, ", ".join(sorted(candidates)))
            (symbol,) = candidates
        if EXCEL_DATE.fullmatch(symbol) or not SINGLE_NAME.fullmatch(symbol):
            symbol = ""
        records.append((query.name, symbol, gene_id))
        if not symbol and not gene_id:
            invalid_queries.append(query)
    if invalid_queries:  # These could not be ordered.
        raise InputError(f"{option_name}: {index.describe_absent(invalid_queries)}")
    absent = pd.DataFrame(records, columns=["name", "symbol", "id"], dtype=object)
    if table and records:
        absent = apply_nomenclature(absent, table)[absent.columns]
    keys = absent["symbol"].where(absent["symbol"] != "", absent["id"]).str.upper()
    return GeneMatches(columns, absent[~keys.duplicated()].reset_index(drop=True))


def describe_absent_genes(genes: pd.DataFrame, names: Iterable[str]) -> str:
    """Return the message that `find_genes` gives for `names` that the table `genes` lacks."""
    return GeneIndex(genes).describe_absent([GeneQuery(name) for name in names])


class GeneIndex:
    """A case-insensitive index of a gene table's rows by name, symbol, ID and alias.

    Parameters
    ----------
    genes
        A gene table, such as `Cells.genes`.
    """

    def __init__(self, genes: pd.DataFrame) -> None:
        self.genes = genes
        self.names, self.symbols, self.ids = (genes[column].tolist() for column in ("name", "symbol", "id"))
        self.rows_by_alias: dict[str, list[int]] = defaultdict(list)
        for row, aliases in enumerate(genes.get("aliases", ())):
            for alias in filter(None, aliases.split("|")):
                self.rows_by_alias[_normalize_name(alias)].append(row)
        ambiguous = filter(None, "|".join(genes.get("ambiguous_aliases", ())).split("|"))
        self.ambiguous_aliases = {
            _normalize_name(alias): symbols
            for alias, _, symbols in (item.rpartition("=") for item in ambiguous)
        }

    def __contains__(self, text: object) -> bool:
        key = _normalize_name(str(text))
        return key in self.rows_by_key or key in self.rows_by_alias or key in self.ambiguous_aliases

    @cached_property
    def rows_by_key(self) -> dict[str, list[int]]:
        """The rows of each normalized name, symbol and ID. Built on first use, as most lists are empty."""
        rows = defaultdict(list)
        for row, texts in enumerate(zip(self.names, self.symbols, self.ids, strict=True)):
            for key in {_normalize_name(text) for text in texts if text}:
                rows[key].append(row)
        return rows

    @cached_property
    def id_prefix(self) -> str:
        """The species' prefix of Ensembl IDs. Without IDs, letter case tells human from mouse."""
        if prefixes := [_get_id_prefix(gene_id) for gene_id in self.ids if gene_id]:
            return max(set(prefixes), key=prefixes.count)
        return "ENSG" if sum(map(str.isupper, self.symbols)) > len(self.symbols) / 2 else "ENSMUSG"

    def find_all(self, query: GeneQuery) -> list[int]:
        """Return every row that `query` names, or that it matches as a glob."""
        rows = self._find_rows(query)
        if rows or not GLOB.search(query.name):
            return rows
        return [
            row
            for row, texts in enumerate(zip(self.names, self.symbols, self.ids, strict=True))
            if any(fnmatch.fnmatchcase(text.upper(), query.name.upper()) for text in texts if text)
        ]

    def find_best(self, query: GeneQuery, option_name: str) -> list[int]:
        """Return at most one row: that of the ID, else that of the exact name, else the most detected."""
        rows = self._find_rows(query)
        if len(rows) < 2:
            return rows
        detected = self.genes["detected"].to_numpy()
        best_row = max(rows, key=lambda row: (self.names[row] == query.name, detected[row]))
        others = ", ".join(self._format_row(row) for row in rows if row != best_row)
        choice = f"took {self._format_row(best_row)}, not {others}"
        logger.info(f"{option_name}: {query.name} names several genes; {choice}")
        return [best_row]

    def describe_id_conflict(self, query: GeneQuery, rows: list[int]) -> str:
        """Describe `query` if it matched `rows` by name although its ID is another row's; else return ""."""
        id_rows = self.rows_by_key.get(_normalize_name(_split_query(query)[1])) if query.id else None
        if not id_rows or rows[0] in id_rows:
            return ""
        return f"{query.name} is listed with the ID of {self._format_row(id_rows[0])}; took {query.name}"

    def describe_absent(self, queries: list[GeneQuery]) -> str:
        """Return a message that lists absent genes, with the probable cause."""
        names = list(dict.fromkeys(query.name for query in queries))
        described = [" ".join(name.split()) + self._get_hint(name) for name in names[:MAX_LISTED_NAMES]]
        count = "1 gene is" if len(names) == 1 else f"{len(names):,} genes are"
        message = f"{count} not in the data: {format_names([*described, *names[MAX_LISTED_NAMES:]])}"
        if queries[0].id and any(self.ids):
            return message
        is_symbol = bool(split_compound_name(names[0])[0])
        if (self.symbols if is_symbol else self.ids).count("") > 0.9 * len(self.names):
            return (
                f"{message}; the data names genes like {self.names[0]}, and --gene-ids pairs symbols with IDs"
            )
        if is_symbol and "aliases" not in self.genes:
            return f"{message}; aliases and previous symbols match only with --nomenclature"
        return message

    def _find_rows(self, query: GeneQuery) -> list[int]:
        symbol, gene_id = _split_query(query)
        id_rows = self.rows_by_key.get(_normalize_name(gene_id), [])
        key = _normalize_name(query.name)
        key = key if key in self.rows_by_key else _normalize_name(symbol)
        name_rows = self.rows_by_key.get(key, [])
        if rows := [row for row in name_rows if row in id_rows]:
            return rows
        if gene_id and UNNAMED_SYMBOL.fullmatch(symbol):  # Each release reassigns names such as AC007952.4.
            name_rows = [row for row in name_rows if not self.ids[row]]
        # One gene's previous symbol may be the current symbol of another, which then takes precedence.
        symbol_rows = [row for row in name_rows if _normalize_name(self.symbols[row]) == key]
        alias_rows = [row for row in self.rows_by_alias.get(key, []) if not (gene_id and self.ids[row])]
        # A name precedes an ID, because users who edit a list's names seldom edit its IDs.
        return symbol_rows or name_rows or id_rows or alias_rows

    def _format_row(self, row: int) -> str:
        return f"{self.names[row]} ({self.ids[row] or f'gene {row + 1} of the input'})"

    def _get_hint(self, name: str) -> str:
        if EXCEL_DATE.fullmatch(name):
            return " (a date: Excel does this to symbols such as MARCH1 and SEPT2; retype it as text)"
        spellings = self._symbols_by_spelling.get(_normalize_spelling(name))
        return f" (did you mean {' or '.join(spellings)}?)" if spellings else ""

    @cached_property
    def _symbols_by_spelling(self) -> dict[str, list[str]]:
        symbols = defaultdict(list)
        for symbol in dict.fromkeys(filter(None, self.symbols)):
            symbols[_normalize_spelling(symbol)].append(symbol)
        return symbols


def _normalize_name(name: str) -> str:
    """R writes HLA-A as HLA.A, and Seurat writes Y_RNA as Y-RNA."""
    return name.upper().replace(".", "-").replace("_", "-")


def _normalize_spelling(name: str) -> str:
    """Ignore punctuation and O for 0. Edit distance is of no use: CD20, CDK20 and CD2 are different genes."""
    # A delimiter is significant between digits (KRTAP1-11, KRTAP11-1) and after MT (MT-TP, MTTP).
    return re.sub(r"(?<!^MT)(?<!\d)[- ]|(?<!^MT)[- ](?!\d)", "", _normalize_name(name)).replace("O", "0")


def _split_query(query: GeneQuery) -> tuple[str, str]:
    symbol, gene_id = split_compound_name(re.sub(GENOME_PREFIX, "", query.name))
    return symbol, split_compound_name(query.id)[1] or gene_id


def _get_id_prefix(gene_id: str) -> str:
    return gene_id.rstrip("0123456789.").upper()


def _make_ambiguity_error(option_name: str, alias: str, symbols: str) -> InputError:
    return InputError(f"{option_name}: {alias} is an alias of several genes ({symbols}); name one of them")


def _match_entries(
    index: GeneIndex, entries: GeneEntries, option_name: str, patterns: bool
) -> tuple[np.ndarray, list[GeneQuery]]:
    """Return the distinct matched rows, and the queries without a match."""
    matched_rows: list[int] = []
    absent, conflicts = [], []
    for entry in [entries] if isinstance(entries, str | PathLike) else entries:
        for query in _expand_entry(entry, index, option_name):
            if rows := index.find_all(query) if patterns else index.find_best(query, option_name):
                matched_rows += rows
                conflicts.append(index.describe_id_conflict(query, rows))
            elif not query.id and (symbols := index.ambiguous_aliases.get(_normalize_name(query.name))):
                raise _make_ambiguity_error(option_name, query.name, symbols)
            elif patterns and GLOB.search(query.name):
                logger.warning(f"{option_name}: no gene matches the pattern {query.name}")
            else:
                absent.append(query)
    if conflicts := list(filter(None, conflicts)):
        logger.warning(f"{option_name}: {format_names(conflicts, limit=3)}")
    return np.array(list(dict.fromkeys(matched_rows)), dtype=np.intp), absent


def _expand_entry(entry: str | PathLike, index: GeneIndex, option_name: str) -> list[GeneQuery]:
    """Return the genes that an entry names, or those of the file that it names."""
    if isinstance(entry, str) and entry.strip() in index:
        return [GeneQuery(entry.strip())]
    if is_file(entry):
        queries = GeneListParser(Path(entry).expanduser(), index).parse()
        # 10x lists human and mouse genes together, and Cd4 there must not match CD4.
        prefixes = [_get_id_prefix(query.id) if query.id.startswith("ENS") else "" for query in queries]
        if len(set(prefixes) - {""}) > 1 and index.id_prefix in prefixes:
            queries = [
                query
                for query, prefix in zip(queries, prefixes, strict=True)
                if prefix in ("", index.id_prefix)
            ]
            logger.info(
                f"{option_name}: skipped {len(prefixes) - len(queries):,} genes of other species in {entry}"
            )
        return queries
    if isdir(expanduser(entry)):  # noqa: PTH111, PTH112  Path raises on an overlong name.
        raise InputError(
            f"{option_name}: {entry} is a directory, not a gene list; name a file in it, or put DATA first"
        )
    if not isinstance(entry, str) or FILE_NAME.search(entry):
        raise InputError(f"{option_name}: there is no file {entry}")
    return [GeneQuery(name) for name in re.split(r"[,;\s]+", entry) if name]

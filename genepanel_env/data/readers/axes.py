"""Classify the names along the axes of a matrix as genes, cells or annotations.

The shape is no evidence of orientation, as either axis may be the longer. Nor is the corner cell of a table,
which a transposition preserves.
"""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from ..genes import EMBEDDED_ID, extract_symbols

OTHER_GENE_ID = re.compile(r"^ENS[A-Z]*[GT]\d{11}|^AT[1-5]G\d{5}|^Y[A-P][LR]\d{3}[WC]|(?i:^gene.?\d+$)")
CELL_NAME = re.compile(r"[ACGT]{8}|^(?:GSM|[SED]RR)\d{5}|(?i:(?<![a-z])(?:cell|barcode|spot|sample).?\d)")
# Families that occur in any list of real genes, and that no plate position or sample code resembles.
GENE_FAMILIES = r"""
    rp[ls]-?\d+[a-z]? mt[-.:](?:nd|co|atp|cy)\w+ slc\d+a\d+ z[nf][fp]\d+ tmem\d+[a-z]? cd\d+[a-z]? hla[-.]\w+
    col\d+a\d krt\d+ s100[ab]\d* c[cx]c?[lr]\d+ il\d+r?[ab]? fam\d+[a-z] c\d+orf\d+ \d{7}[a-z]\d\drik
    sox\d+ fox[a-z]\d hox[a-d]\d+ gzm[a-z] ms4a\d+ atp\d[a-z]\d? ndufa\d+ act[ab]\d? gapdh malat1 b2m
    epcam ptprc pecam1 vim lyz\d? nkg7 gfap mbp ins\d? gcg sst mki67 unc-\d+ cg\d{4,5}
"""
GENE_FAMILY = re.compile("|".join(f"({family})" for family in GENE_FAMILIES.split()), re.IGNORECASE)
MIN_FAMILY_COUNT = 3
NAME_SAMPLE_SIZE = 5_000

# The words of annotation names. No keyword is a gene symbol; a modifier may be one (MAX, GC, SNN).
KEYWORD_TEXT = """
    id index barcode barcodes cell cells cellid entity ident unnamed cluster clusters label labels celltype
    type class subclass annotation group batch sample donor patient subject condition replicate tissue age sex
    time timepoint day stage plate well lane slide section region fov leiden louvain seurat resolution count
    phenograph kmeans counts ncount ncounts ncells total sum umi umis reads transcripts molecules genes ngenes
    feature features nfeature percent pct fraction ratio mito ribo score doublet phase pseudotime depth
    library libsize size area volume width height perimeter centroid center centre coord coordinate position
    global local pixel imagerow imagecol array spatial umap tsne dapi length genelength chr chromosome start
    end strand entrez entrezid mean average median variance dispersion content biotype expression detected
    grand idx clust subcluster frac transcript tile field level aspect pxl bregma
"""
MODIFIER_TEXT = """
    n num number of by in top log p per mt rb hb rna mrna sct gc x y z min max s g m orig snn res row col px
    gene name assigned predicted factor base avg expr qc nucleus control probe codeword tag spot segmentation
    animal object fullres
"""
KEYWORDS, MODIFIERS = frozenset(KEYWORD_TEXT.split()), frozenset(MODIFIER_TEXT.split())
TOKEN = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
# Other names with a number are those of genes (ID1, end-1) or of cells (sample_1).
NUMBERED_TERM = re.compile(r"(?i)log1p|log2|log10|g2m|top_\d+")
NUMBERED_ANNOTATION = re.compile(
    r"(?i)(?:x[-_.])?(?:umap|t.?sne|spatial|harmony|pca?[-_.])[-_. ]?\d+"
    r"|(?:leiden|louvain|kmeans|unnamed).*\d"
    r"|(?:.*[-_.])?(?:res|resolution|level)[-_. ]?[\d.]+|(?:min|max)[-_.][xyz]|[xyz][-_.](?:min|max|um|px)"
)
# Each name is also a gene in some species, so only a complete pair marks its group as coordinates.
COORDINATE_GROUPS = {("x", "y"): "[xyz]"} | {
    (f"{stem}{separator}1", f"{stem}{separator}2"): re.escape(stem + separator) + r"\d+"
    for stem in ("pc", "pca", "dim", "dimension", "component", "axis", "dc", "mds", "phate", "embedding")
    for separator in ("", "_", ".", " ")
}

ID_HEADER = re.compile(
    r"(?i)(?:cell|entity|object|spot|obs|gene|entrez)[-_. ]?(?:id|barcode|name)s?|idx?|barcodes?|names?"
    r"|cells?|gene|entrez(?:.?gene.?id)?|cell.?(?:index|label|number)"
)
ID_SCOPE_HEADER = re.compile(r"(?i)(?:slide|sample|section|region|batch|fov)(?:.?(?:id|name))?")
# Text that is neither a number nor a missing value. A single + or - is a strand.
WORD = re.compile(r"(?i)(?!na$|nan$|n/a$|#.*|-?inf$|null$|-?\d*[.,]?\d*e[-+]?\d+$).*[^\W\d_]|[-+]$")


def detect_gene_axis(row_names: Sequence[str], column_names: Sequence[str]) -> str | None:
    """Return "rows" or "columns" for the axis that holds the genes, or None if the names do not tell."""
    in_rows = are_genes(row_names) or are_cells(column_names)
    in_columns = are_genes(column_names) or are_cells(row_names)
    if in_rows == in_columns:
        return None
    return "rows" if in_rows else "columns"


def are_genes(names: Sequence[str]) -> bool:
    """Return whether `names` are mostly gene IDs, or include several common gene families."""
    sample = _sample_names(names)
    if sum(bool(EMBEDDED_ID.search(name) or OTHER_GENE_ID.search(name)) for name in sample) > len(sample) / 2:
        return True
    families = {match.lastindex for match in map(GENE_FAMILY.fullmatch, extract_symbols(sample)) if match}
    return len(families) >= MIN_FAMILY_COUNT


def are_cells(names: Sequence[str]) -> bool:
    """Return whether `names` are mostly barcodes, accessions or names such as cell_1."""
    sample = _sample_names(names)
    return sum(bool(CELL_NAME.search(name)) for name in sample) > len(sample) / 2


def are_words(texts: Sequence[str]) -> bool:
    """Return whether most non-empty `texts` are neither numbers nor missing values."""
    texts = [text for text in texts if text]
    return sum(bool(WORD.match(text)) for text in texts if text != "0") > len(texts) / 2


def find_annotation_names(names: Sequence[str]) -> np.ndarray:
    """Find the names of IDs, clusters, quality metrics, coordinates and gene properties.

    Parameters
    ----------
    names
        The names along one axis.

    Returns
    -------
    Boolean mask of shape `(len(names),)`, true where every word of a name is an annotation term.
    """
    indices = [index for index, name in enumerate(names) if has_annotation_keyword(name)]
    matches = [i for i in indices if _split_words(names[i]) <= KEYWORDS | MODIFIERS]
    mask = np.array([NUMBERED_ANNOTATION.fullmatch(name) is not None for name in names], bool)
    # In a naming scheme such as cell_a to cell_z, a few names consist of terms by coincidence.
    mask[matches] = len(indices) - len(matches) <= len(names) / 2
    lowercase = [name.lower() for name in names]
    distinct = set(lowercase)
    for pair, pattern in COORDINATE_GROUPS.items():
        if distinct.issuperset(pair) and not {"w", "x"} <= distinct:  # Not an alphabet.
            mask |= [bool(re.fullmatch(pattern, name)) for name in lowercase]
    return mask


def has_annotation_keyword(name: str) -> bool:
    """Return whether any word of `name` is an annotation term, as in `my_clusters`."""
    return not KEYWORDS.isdisjoint(_split_words(name)) and not re.search(r"\d", NUMBERED_TERM.sub("", name))


def get_scoped_ids(table: pd.DataFrame) -> pd.Series | None:
    """Join numeric cell IDs that restart in each field of view or sample to their scope, as `fov_cellID`.

    Parameters
    ----------
    table
        Text columns, with one row for each cell.

    Returns
    -------
    Text of shape `(n_cells,)`, or None if `table` has no such columns.
    """
    id_columns = (column for name, column in table.items() if is_id_header(name))
    ids = next((column for column in id_columns if not are_words(column.iloc[:100].tolist())), None)
    # CosMx's fov and cell_ID are joined even in a single field of view, so that all its files agree.
    is_cosmx = "fov" in table and "cell_ID" in table
    if ids is None or (ids.is_unique and not is_cosmx):
        return None
    ids = table["cell_ID"] if is_cosmx else ids
    scopes = [name for name in table if ID_SCOPE_HEADER.fullmatch(name)]
    for name in sorted(scopes, key=lambda name: name.lower() != "fov"):
        ids = table[name] + "_" + ids
        if ids.is_unique:
            return ids
    return None


def is_id_header(header: object) -> bool:
    """Return whether `header` names a column of cell or gene IDs, such as `cell_id` or `Barcode`."""
    return bool(ID_HEADER.fullmatch(str(header)))


def _split_words(name: str) -> set[str]:
    """Split at punctuation, digits and changes of case."""
    return set(map(str.lower, TOKEN.findall(name)))


def _sample_names(names: Sequence[str]) -> list[str]:
    return list(map(str, names[:: 1 + len(names) // NAME_SAMPLE_SIZE]))

import numpy as np
import pandas as pd
import pytest

from genepanel_env import InputError, read
from genepanel_env.data import DataSettings, load_cells
from genepanel_env.data.delimited import TextTable
from genepanel_env.data.readers import text as text_matrix

DIALECTS = {
    "plain": {},
    "tabs": {"sep": "\t"},
    "R": {"sep": " ", "index_label": False, "quoting": 2},
    "short header": {"index_label": False},
    "misleading corner": {"index_label": "gene"},
    "German Excel": {"sep": ";", "decimal": ",", "encoding": "utf-8-sig", "lineterminator": "\r\n"},
    "Unicode text": {"sep": "\t", "encoding": "utf-16"},
    "exponents": {"float_format": "%.6e"},
}


def assert_reads_as(path, table, **options):
    result = read(path, **options).to_df()
    assert (list(result.index), list(result.columns)) == (list(table.index), list(table.columns))
    np.testing.assert_array_equal(result, table)


@pytest.mark.parametrize("name", ["a.txt", "a.csv.gz"])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("dialect", DIALECTS)
def test_dialects_give_the_same_matrix(tmp_path, data, dialect, transposed, name):
    table = data.to_df() / 4
    (table.T if transposed else table).to_csv(tmp_path / name, **DIALECTS[dialect])
    assert_reads_as(tmp_path / name, table)


def test_titles_comments_totals_and_padding_are_skipped(tmp_path, data):
    table = data.to_df()
    lines = table.T.to_csv().replace(",", " , ").splitlines()
    total = "Total," + ",".join(map(str, table.sum(axis=1)))
    rows = ["Counts, run 7", "", "# made with care", *lines[:9], "," * 60, *lines[9:], total, "End of export"]
    (tmp_path / "a.csv").write_text(",\n".join(rows))
    assert_reads_as(tmp_path / "a.csv", table)


def test_annotation_columns_are_not_genes(tmp_path, data):
    table = data.to_df().assign(type=data.obs["type"].mask(data.obs["type"] == "c"))
    table.insert(0, "cluster", 3)
    table.reset_index(names="barcode").to_csv(tmp_path / "a.csv")
    assert_reads_as(tmp_path / "a.csv", data.to_df())
    assert list(load_cells(tmp_path / "a.csv", DataSettings(labels="type")).labels) == ["a", "b"] * 20


def test_name_column_may_be_in_any_position(tmp_path, data):
    table = data.to_df().T
    table.insert(1, "gene", table.index)
    table.to_csv(tmp_path / "a.csv", index=False)
    assert_reads_as(tmp_path / "a.csv", data.to_df())


def test_featurecounts_table_is_read(tmp_path, data):
    annotations = data.var.reset_index(names="gene_name").set_index("gene_ids").rename_axis("Geneid")
    table = data.to_df().set_axis(annotations.index, axis=1).T
    annotations.assign(Chr=1, Strand="+", Length=900).join(table).to_csv(tmp_path / "a.tsv", sep="\t")
    assert_reads_as(tmp_path / "a.tsv", table.T)
    assert list(load_cells(tmp_path / "a.tsv").genes["symbol"]) == list(data.var_names)


def test_cells_may_lack_names(tmp_path, data):
    data.to_df().to_csv(tmp_path / "a.csv", index=False)
    data.to_df().T.to_csv(tmp_path / "b.csv", header=False)
    data.to_df().reset_index(drop=True).T.to_csv(tmp_path / "c.csv")
    for name in "a.csv", "b.csv", "c.csv":
        result = read(tmp_path / name)
        assert list(result.var_names) == list(data.var_names)
        np.testing.assert_array_equal(result.to_df(), data.to_df())


def test_ambiguous_orientation_requires_genes_in(tmp_path, data):
    table = (
        data.to_df().set_axis([f"CD{n}" for n in range(60)]).set_axis([f"H{n}" for n in range(40)], axis=1)
    )
    table.to_csv(path := tmp_path / "a.csv")
    with pytest.raises(InputError, match="--genes-in rows or --genes-in columns"):
        read(path)
    assert_reads_as(path, table, genes_in="columns")
    assert_reads_as(path, table.T, genes_in="rows")


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("", "line 5: a value is missing"),
        ("inf", "line 5: 'inf' is not"),
        ("NA", "line 5: 'NA' is not"),
        ("1,234.5", "line 5: '1,234.5'"),
    ],
)
def test_invalid_value_is_reported_with_its_line(tmp_path, data, value, message):
    table = data.to_df().astype(object)
    table.iloc[3, 0] = value
    table.to_csv(tmp_path / "a.csv")
    with pytest.raises(InputError, match=message):
        read(tmp_path / "a.csv")


@pytest.mark.parametrize("name", ["a.csv", "a.csv.gz"])
def test_size_limit_applies_to_decompressed_text(tmp_path, data, monkeypatch, name):
    data.to_df().to_csv(tmp_path / name)
    monkeypatch.setattr(text_matrix, "MAX_TEXT_BYTES", len(data.to_df().to_csv()) - 1)
    with pytest.raises(InputError, match="the limit is"):
        read(tmp_path / name)


@pytest.mark.parametrize("count", [2000, 1234, 1_234_567])
@pytest.mark.parametrize(("mark", "decimal"), [(",", "point"), (".", "comma")])
@pytest.mark.parametrize("separator", [",", ";"])
def test_thousands_separators_require_decimal(tmp_path, data, count, mark, decimal, separator):
    table = pd.DataFrame(data.X.toarray(), data.obs_names, data.var_names)
    table.iloc[3, 5] = count
    table.map(lambda value: f"{value:,}".replace(",", mark)).to_csv(path := tmp_path / "a.csv", sep=separator)
    with pytest.raises(InputError, match=f"line 5: .*--decimal {decimal}"):
        read(path)
    assert_reads_as(path, table, decimal=decimal)


def test_unambiguous_grouping_and_fixed_decimals_are_read(tmp_path, data):
    table = data.to_df() * 1000
    table.map(lambda value: f"{value:,}".replace(",", "\u00a0")).to_csv(path := tmp_path / "a.csv")
    assert_reads_as(path, table)
    (table := data.to_df() / 8).to_csv(path, float_format="%.3f")
    assert_reads_as(path, table)
    with pytest.raises(InputError, match="is not a finite number"):
        read(path, decimal="comma")


NAMED_ANNOTATIONS = """
    cluster_id RNA_snn_res.0.5 leiden_0.8 nCount_RNA percent.mt log1p_total_counts G2M.Score UMAP_1 tSNE2
    x_centroid CenterX_global_px min_y volume Cell_Index my_clusters infection cluster2
"""


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("position", [0, 40])
def test_numeric_annotations_are_not_genes(tmp_path, data, transposed, position):
    table, rng = data.to_df(), np.random.default_rng(0)
    names = [*NAMED_ANNOTATIONS.split(), "x", "y", "PC1", "PC2", "Dim.1", "Dim.2", "Dim.3"]
    annotations = {name: rng.integers(-9, 99, 60) for name in names}
    annotations |= {"All": table.sum(axis=1), "Velocity": rng.normal(size=60), "Origin": ["gut", "lung"] * 30}
    for name, values in annotations.items():
        table.insert(position, name, values)
    (table.T if transposed else table).to_csv(path := tmp_path / "a.csv")
    assert_reads_as(path, data.to_df())
    labels = load_cells(path, DataSettings(labels="cluster_id")).labels
    assert list(labels) == list(map(str, annotations["cluster_id"]))


@pytest.mark.parametrize("transposed", [False, True])
def test_gene_statistics_are_not_cells(tmp_path, data, transposed):
    table = data.to_df().T
    table = table.assign(All=table.sum(axis=1), baseMean=table.mean(axis=1), n_cells=7, Rank=range(40))
    (table.T if transposed else table).to_csv(tmp_path / "a.csv")
    assert_reads_as(tmp_path / "a.csv", data.to_df())


def test_single_letters_are_genes(tmp_path, data):
    table = data.to_df().iloc[:, :26].set_axis(list("abcdefghijklmnopqrstuvwxyz"), axis=1)
    table.to_csv(tmp_path / "a.csv")
    assert_reads_as(tmp_path / "a.csv", table)


def test_lowercase_symbols_are_genes(tmp_path, data):
    table = data.to_df().rename(columns={"ABC32": "XIST"}).rename(columns=str.lower)
    table.to_csv(tmp_path / "a.csv")
    assert_reads_as(tmp_path / "a.csv", table)


def test_genes_that_resemble_annotations_are_kept(tmp_path, data):
    names = ["BID", "IDS", "ID1", "MAX", "PC", "PCA3", "SNN", "GC", "Y_RNA", "y", "end-1", "tdtomato"]
    table = data.to_df().set_axis([*data.var_names[:28], *names], axis=1)
    for cell_names in table.index, [f"cell_{a}{b}" for a in ("", "a", "b") for b in "ghijklmnopqrstuvwxyz"]:
        table = table.set_axis(cell_names)
        for stored in table, table.T:
            stored.to_csv(tmp_path / "a.csv")
            assert_reads_as(tmp_path / "a.csv", table)


@pytest.mark.parametrize(
    ("header", "first_id"), [("Cell_Index", 880_000), ("EntityID", 10**18), ("Obj", 10**18), ("X", 1)]
)
def test_numeric_cell_ids_are_kept_exactly(tmp_path, data, header, first_id):
    table = data.to_df().set_axis([str(first_id + index) for index in range(60)])
    table.to_csv(tmp_path / "a.csv", index_label=header)
    assert_reads_as(tmp_path / "a.csv", table)
    table.reset_index(names="cell_id").set_axis(range(1, 61)).to_csv(tmp_path / "a.csv")
    assert_reads_as(tmp_path / "a.csv", table)


def test_cosmx_cells_are_named_by_fov_without_the_background_row(tmp_path, data):
    ids = pd.DataFrame({"fov": np.arange(60) // 20 + 1, "cell_ID": np.arange(60) % 20})
    ids.join(data.to_df().reset_index(drop=True)).to_csv(tmp_path / "a.csv", index=False)
    table = data.to_df().set_axis([f"{fov}_{cell}" for fov, cell in ids.to_numpy()])
    assert_reads_as(tmp_path / "a.csv", table[ids["cell_ID"].to_numpy() > 0])


@pytest.mark.parametrize("separator", ",;\t ")
def test_sparse_rows_equal_the_rows_of_the_csv_module(tmp_path, separator):
    rng = np.random.default_rng(0)
    names = ["G1", '"G1"', '"a, b"', '"a\nb"', "0", "", "\u03b1", "a b", "0.0"]
    values = ["0"] * 20 + ["0.0", "0.05", "0.00", "00", "10", "0.", "7", " 3", "", '"1"', "1e0", "-0"]
    lines = [separator.join([rng.choice(names), *rng.choice(values, 4)]) for _ in range(500)]
    (path := tmp_path / "a.csv").write_text("\n".join(lines), "utf-8")
    table = TextTable(path, "utf-8", separator)
    expected = [row for _, row in table.iter_rows() if len(row) > 1]
    rows = [row for row in table.iter_sparse_rows(0, ["header"]) if row.length > 1]
    for row, fields in zip(rows, expected, strict=True):
        texts = dict(zip(row.indices, row.texts, strict=True))
        actual = [texts.get(index, "0") for index in range(row.length)]
        assert all(a == b or (a, b) == ("0", "0.0") for a, b in zip(actual, fields, strict=True)), fields


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_short_unicode_text_is_not_read_as_windows_1252(tmp_path, encoding):
    fields = ["Genes", "\u200bCD3E", "HLA\u2013A"]
    (path := tmp_path / "a.csv").write_text(",".join(fields) + "\n", encoding)
    assert list(TextTable.from_path(path).iter_rows()) == [(1, fields)]

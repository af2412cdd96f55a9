import numpy as np
import pytest

from secagg import UsageError
from secagg._tables import read_table
from secagg._tables.moments import secure_moments
from secagg._tables.records import gather_records


@pytest.fixture
def gather(tmp_path):
    def gather(*contents, site="site", **options):
        tables = []
        for number, content in enumerate(contents):
            (tmp_path / f"{number}.csv").write_text(content)
            tables.append(read_table(tmp_path / f"{number}.csv", expect=["y"]))
        return gather_records(tables, label="y", site=site, **options)

    return gather


MIXED = """site,patient_id,x,sex,pain,name,unit,remark,y
B,1,0.5,M,none,Ann,cm,,yes
a,2,1.5,f,mild,Bob,cm,,No
b,3,?,m,mild,Cem,cm,late,no
A,4,2.5,F,bad,Dee,cm,,YES
a,5,3.5,m,None,Eve,cm,,NA
c,6,4.5,?,bad,Fay,cm,,no
a,7,5.5,m,bad,Gus,cm,,no
"""


def test_columns_become_features_and_all_that_is_left_out_is_told(gather):
    records = gather(MIXED)
    pains = [("pain", "bad"), ("pain", "mild"), ("pain", "none")]
    assert records.feature_names == [*pains, ("sex", "M"), ("x", None)]
    assert records.features.tolist() == [
        [0, 0, 1, 1, 0.5],
        [0, 1, 0, 0, 1.5],
        [1, 0, 0, 0, 2.5],
        [1, 0, 0, 1, 5.5],
    ]
    assert (records.classes, records.labels.tolist()) == (["No", "yes"], [1, 0, 1, 0])
    assert (records.site_names, records.sites.tolist()) == (["a", "B"], [1, 0, 0, 0])
    assert records.dropped_rows == 3
    assert records.notes == [
        "left out column 'name': it has 6 different texts (--categorical keeps it)",
        "left out column 'patient_id': it looks like an identifier",
        "left out column 'remark': most of its cells are missing",
        "left out column 'unit': it has one value only",
        "dropped 3 of 7 rows for missing values: 1 in 'y', 1 in 'sex', 1 in 'x'",
        "left out site 'c': it has no complete row",
    ]


def test_ignored_columns_drop_no_rows_and_numbers_can_be_categories(gather):
    content = "site,x,z,y\n1,1,?,10\n1.0,2,1,2\n2,3+,2,2.0\n"
    records = gather(content, ignore=["Z"], categorical=["X"])
    assert records.features.tolist() == np.eye(3).tolist()
    assert (records.classes, records.site_names) == (["2", "10"], ["1", "2"])


def test_each_file_is_a_site_and_has_its_own_form(gather):
    records = gather("x,y\n1.5,0\n", "Y;X\n1;2,5\n", site=None)
    assert (records.site_names, records.features.tolist()) == (["0", "1"], [[1.5], [2.5]])


@pytest.mark.parametrize(
    ("contents", "options", "message"),
    [
        (["site,x,y\na,1,0\nb,2,0\n"], {}, "the same 'y'"),
        (["site,x,y\na,1,0.1\nb,2,0.2\nc,3,0.3\n"], {}, "too many for classes"),
        (["site,x,y\na,1,0\nb,1,1\n"], {}, "no column is left"),
        (["site,x,y\na,1,?\n?,2,1\n"], {}, "every row has a missing value"),
        (["site,x,y\na,1,0\nb,2,1\nc,3+,1\n"], {}, "line 4, column 'x'"),
        (["site,x,y\na,1,0\nb,2,1\n"], {"ignore": ["z"]}, "no column 'z'"),
        (["site,x,y\na,1,0\nb,2,1\n"], {"site": "Y"}, "different columns"),
        (["x,y\n1,0\n", "x,z,y\n2,3,1\n"], {"site": None}, "0.csv lacks the column 'z'"),
    ],
)
def test_tables_that_cannot_be_learned_from(gather, contents, options, message):
    with pytest.raises(UsageError, match=message):
        gather(*contents, **options)


@pytest.mark.parametrize("scheme", ["lom", "jl"])
def test_secure_moments_match_the_pooled_rows_at_any_scale(scheme):
    noise = np.random.default_rng(0).normal(size=(60, 5))
    rows = noise * [1, 1e9, 1e-11, 100, 0] + [0, 1.7e12, 0, 1e8, 0.1]
    sites = {"a": rows[:1], "b": rows[1:20], "c": rows[20:]}
    mean, scale = secure_moments(sites, scheme=scheme)
    np.testing.assert_allclose(mean, rows.mean(0), rtol=1e-6)
    np.testing.assert_allclose(scale, [*rows.std(0)[:4], 1], rtol=1e-6)

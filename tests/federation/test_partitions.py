from pathlib import Path

import pytest

from secagg import UsageError
from secagg.federation import Partition, read_partitions

FETS = Path(__file__).parents[3] / "shared/data/fets"


@pytest.mark.skipif(not FETS.exists(), reason="the FeTS partition files are not here")
@pytest.mark.parametrize(("number", "nodes", "largest"), [(1, 23, 511), (2, 33, 171)])
def test_the_real_files(number, nodes, largest):
    sizes = [len(each) for each in read_partitions(FETS / f"partitioning_{number}.csv").values()]
    assert (len(sizes), sum(sizes), min(sizes), max(sizes)) == (nodes, 1251, 4, largest)


def test_train_or_val(tmp_path):
    rows = "\ufeffpartition id;Subject_ID;TrainOrVal\r\n1;007;train\r\n2;b;Val\r\n1;c;val\r\n"
    (tmp_path / "p.csv").write_bytes(rows.encode())
    assert read_partitions(tmp_path / "p.csv") == {
        "1": Partition(("007",), ("c",)),
        "2": Partition((), ("b",)),
    }


@pytest.mark.parametrize(
    ("row", "message"),
    [("2,a,train", "line 2 already"), ("2,,train", "missing"), ("2,b,test", "train or val")],
)
def test_a_bad_row_is_named_by_its_line(tmp_path, row, message):
    (tmp_path / "p.csv").write_text(f"Partition_ID,Subject_ID,TrainOrVal\n1,a,train\n{row}\n")
    with pytest.raises(UsageError, match=f"line 3.*{message}"):
        read_partitions(tmp_path / "p.csv")

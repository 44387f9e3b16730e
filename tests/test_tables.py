from hypothesis import given
from hypothesis import strategies as st

from mlip_muon.tables import table


def test_columns_are_as_wide_as_their_cells():
    rows = [["", "RMSE", "MAE"], ["forces (meV/Å)", "7.50", "12345.00"]]
    assert table(rows).splitlines() == [
        "                RMSE       MAE",
        "forces (meV/Å)  7.50  12345.00",
    ]
    assert table([["H", "1", ""], ["Cu", "29", "a metal"]], "<><") == "H    1\nCu  29  a metal"


@given(st.lists(st.text("aÅ ²{}\n\r\t\x1b\u2028"), min_size=1))
def test_any_text_stays_in_its_row(names):
    lines = table([name, "1"] for name in names).splitlines()
    assert len(lines) == len(names) and len(set(map(len, lines))) == 1
    assert all(line.isprintable() for line in lines)

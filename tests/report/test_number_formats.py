from rayfl.report.number_formats import ColumnFormat


def test_a_size_has_a_spread_only_if_it_shows():
    close, apart = [33_200_000, 33_200_900], [33_000_000, 35_000_000]
    sizes = ColumnFormat.of("training/bytes_up", [close, apart])
    assert sizes.cell(close, 2) == "33.2 MB"
    assert sizes.cell(apart, 2) == "34.0 MB ± 1.4 MB"
    assert ColumnFormat.of("test/local", [[0.5, 0.5]]).cell([0.5, 0.5], 2) == "50.0 ± 0.0"

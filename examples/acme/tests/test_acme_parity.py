from dispatch.testing.pytest_plugin import check


def test_parity(parity_cell):
    check(parity_cell)

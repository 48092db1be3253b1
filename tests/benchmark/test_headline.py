from benchmark import headline
from benchmark.results import Record, Run


def suite(*ours):
    runs = [Run("pbsreset", "command", one, None if one else "it broke") for one in ours]
    return {"suite": Record("a suite", runs=[*runs, Run(headline.suite.STOCK, "command", 30.0)])}


def first_row(records):
    return [cell.strip() for cell in headline.markdown(records).splitlines()[2].split("|")[2:-1]]


def test_a_row_is_judged_by_the_ratio_of_the_medians():
    assert first_row(suite(5.0, 6.0, 20.0)) == ["6", headline.suite.STOCK, "30", "5", "3", "yes"]
    assert first_row(suite(12.0))[-3:] == ["2.5", "3", "**no**"]


def test_a_row_with_a_failed_or_missing_run_claims_nothing():
    assert first_row(suite(5.0, None, 5.0))[-1] == first_row({})[-1] == "not measured"

from support.paths import ROOT
from thinning.steady_runs import report_of


def test_format_2_means_what_it_did():
    """The fixture has every kind of summary and must never change. The figures are PyTorch's own."""
    report = report_of(ROOT / "tests/shim/format-2.jsonl")
    (rank,) = report["ranks"]
    assert rank["parameters"]["local"] == 3_430_400
    assert rank["memory"]["peak_allocated_bytes"] == 90_329_088
    assert rank["memory"]["peak_reserved_bytes"] == 157_286_400
    tokens = [226, 234, 138, 194, 252, 230, 204, 250, 218, 182, 256, 162]
    assert [step["tokens"] for step in rank["steps"]] == tokens
    assert rank["pauses"] == []
    # FSDP gathers each of four blocks twice and the rest once, and scatters each once.
    for kind, calls in (("all_gather", 9), ("reduce_scatter", 5)):
        assert round(sum(row["calls"] for row in report["collectives"] if row["kind"] == kind)) == calls

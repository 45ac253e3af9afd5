"""Traces of real runs, and the one kept from version 1 of the format."""

import json
from pathlib import Path

from trace_files import FIXTURE, aliquot, summary

MODEL = Path(__file__).with_name("dense_block.pbtxt")


def record(path, *options):
    return json.loads(aliquot("run", MODEL, "--json", "--trace", path, *options))


def test_the_trace_agrees_with_the_runs_own_counts(tmp_path):
    for options in ([], ["--no-alias"], ["--no-forward"], ["--no-plan"]):
        run = record(tmp_path / "t", *options)
        found = summary(tmp_path / "t")
        assert found["plan"]["lower_bound_bytes"] == run["live_bytes"]
        assert found["copied_bytes"] == run["copied_bytes"] + run["output_copied_bytes"]
        assert found["forwarded"] == run["forwarded"]
        assert (found["steps"], found["end_bytes"], found["truncated"]) == (1, 0, False)


def test_the_diff_against_no_alias_names_the_concats(tmp_path):
    record(tmp_path / "copying", "--no-alias")
    record(tmp_path / "sharing")
    diff = aliquot("trace", "diff", tmp_path / "copying", tmp_path / "sharing", "--json")
    saved = {row["name"] for row in json.loads(diff)["changes"]["copied"] if not row["after_bytes"]}
    assert saved >= {"concat1", "concat2"}


def test_a_trace_of_version_1_still_opens():
    found = summary(FIXTURE)
    assert (found["events"], found["steps"], found["peak_bytes"]) == (96, 2, 4096)
    assert (found["copied_bytes"], found["forwarded"], found["views"]) == (4096, 6, 8)
    assert found["live_at_peak"][0]["name"] == "c"

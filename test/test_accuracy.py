"""Accuracy on a fixed generated set. The bounds are a little under the measured values, which differ between CPUs."""

import json

import pytest
from conftest import run_waldo_in_process


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    root = tmp_path_factory.mktemp("accuracy")
    assert run_waldo_in_process("synth", "--out", root, "--objects", 6, "--images", 24, "--seed", 21).returncode == 0
    return root


def run_and_score(dataset, results, *options):
    assert run_waldo_in_process("bop", "run", dataset, "--out", results, *options).returncode == 0
    return json.loads(run_waldo_in_process("bop", "score", dataset, results, "--json").stdout)


def test_recall_with_counts_given(dataset, tmp_path):
    figures = run_and_score(dataset, tmp_path / "results.csv")
    assert figures["ar"] > 0.86 and figures["uar"] > 0.84, json.dumps(figures)


@pytest.fixture(scope="module")
def figures_with_no_counts(dataset):
    return run_and_score(dataset, dataset / "results.csv", "--no-counts")


def test_precision_with_no_counts(figures_with_no_counts):
    assert figures_with_no_counts["precision"] > 0.96, json.dumps(figures_with_no_counts)


def test_recall_with_no_counts(figures_with_no_counts):
    assert figures_with_no_counts["half_visible_found"] > 0.85, json.dumps(figures_with_no_counts)

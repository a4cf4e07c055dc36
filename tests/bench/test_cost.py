import json

import pytest

from benchmarks.mock_server import Mock
from sapwood.cli.main import main

TRAFFIC = "--price-per-hour 1.79 --requests-per-month 50000 --output-tokens 200"


@pytest.fixture
def cost(capsys):
    def run(flags, *more):
        capsys.readouterr()
        main(["cost", *flags.split(), *map(str, more)])
        return capsys.readouterr().out

    return run


def test_a_month_a_thousand_tokens_and_the_payback(cost):
    text = cost(f"{TRAFFIC} --replicas 1 --current-replicas 2 --migration-cost 800")
    assert all(figure in text for figure in ("$1,306.70\n", "$0.13067\n", "0.61 months"))


@pytest.mark.parametrize("replicas", [2, 3])
def test_with_no_replica_saved_there_is_no_payback(cost, replicas):
    flags = f"{TRAFFIC} --replicas {replicas} --current-replicas 2 --migration-cost 800"
    assert "no payback" in cost(flags)
    assert json.loads(cost(flags, "--json"))["estimates"][0]["payback_months"] is None


def test_replicas_follow_from_the_best_run_that_held(bench, cost, refusal, tmp_path):
    with Mock() as mock:
        results = bench(mock.url, "--requests 2 --concurrency 1,2 --price-per-hour 2")
    facts = [(4, None), (9, "too slow"), (9, "too slow"), (9, "too many failed")]
    for run, (goodput, missed) in zip(results["runs"], facts, strict=True):
        run.update(goodput_per_s=goodput, missed=missed)
    (path := tmp_path / "edited.json").write_text(json.dumps(results))
    flags = "--peak-rate 9 --requests-per-month 1M --json --bench"
    cold, warm = json.loads(cost(flags, path))["estimates"]
    assert (cold["replicas"], cold["per_month"], warm["replicas"]) == (3, 3 * 2 * 730, None)
    assert cold["per_1k_tokens"] == pytest.approx(4380 / 64_000)

    path.write_text(json.dumps({**results, "version": 2}))
    assert "result version 2" in refusal(cost, flags, path)
    path.write_text("[]")
    assert "is not a result" in refusal(cost, flags, path)


@pytest.mark.parametrize(
    "flags", ["", "--price-per-hour nan", f"{TRAFFIC} --peak-rate 2", f"{TRAFFIC} --replicas 0"]
)
def test_bad_flags_are_named(cost, refusal, flags):
    assert "--" in refusal(cost, flags)

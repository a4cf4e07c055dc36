"""The command against a mock. Times are bounded only from below, which noise cannot break."""

import csv
import json
import signal
import socket
import subprocess
import sys
from collections import Counter
from functools import partial

import pytest

from benchmarks.mock_server import Mock
from sapwood.bench import terminal
from sapwood.bench.results import Results
from sapwood.bench.tables import answer_tables, run_tables
from tests.support.http import wait_until

SMALL = "--cache cold --output-tokens 4 --requests 4"


def test_counts_are_the_servers_and_faults_are_failures(bench):
    faults = {1: "503", 2: "drop", 3: "error", 4: "unfinished", 5: "garbage"}
    with Mock(0.03, 0.002, tokens_per_chunk=5, faults=faults) as mock:
        results = bench(mock.url, "--cache cold --requests 12 --output-tokens 16")
    [run], done = results["runs"], [x for x in mock.served if not x.fault]
    assert (results["version"], run["completed"], run["failed"]) == (1, 7, 5)
    assert run["output_tokens"] == 7 * 16
    assert run["prompt_tokens"] == sum(x.prompt_tokens for x in done)
    assert run["ttft_s"]["p50"] >= min(x.first - x.arrived for x in done) >= 0.03
    assert run["e2e_s"]["p50"] >= min(x.ended - x.arrived for x in done)
    assert run["missed"] == "too many failed"
    assert set(run["failures"]) == {
        "HTTP 503: busy",
        "the connection closed before the reply ended",
        "error in the stream: out of memory",
        "the stream ended without a finish reason",
        "an event in the stream is malformed",
    }


def test_passages_recur_in_new_orders_after_an_unmeasured_warm_up(bench):
    flags = "--workload passages --cache warm --warm-up 9 --requests 12 --input-tokens 9"
    with Mock() as mock:
        sent, generate = [], mock._generate
        mock._generate = lambda body, *streams: sent.append(body) or generate(body, *streams)
        [run] = bench(mock.url, flags, "--output-tokens", 2)["runs"]
    bodies = [x for x in sent if "documents" in x]
    assert run["completed"] == 12 and [x["max_tokens"] for x in bodies] == [1] * 9 + [2] * 12
    lists = [[x["text"] for x in body["documents"]] for body in bodies]
    [(commonest, count)] = Counter(x for each in lists for x in each).most_common(1)
    assert {len(set(x)) for x in lists} == {6} and count > 8
    assert len({x.index(commonest) for x in lists if commonest in x}) > 3


@pytest.mark.parametrize("workload", ["chat", "docqa", "rag", "agent"])
def test_cold_reuses_nothing_and_warm_only_what_is_shared(bench, workload):
    flags = f"--workload {workload} --requests 6 --shared-tokens 180 --input-tokens 90"
    with Mock(has_cache=True) as mock:
        for _ in range(2):  # The second time, the server has seen this seed's text.
            cold, warm = bench(mock.url, flags, "--output-tokens", 2)["runs"]
            assert (cold["completed"], cold["cached_tokens"], warm["completed"]) == (6, 0, 6)
            assert all(160 < x.cached_tokens < x.prompt_tokens - 70 for x in mock.served[-6:])


def test_no_run_repeats_anothers_questions(bench):
    with Mock() as mock:
        bench(mock.url, "--requests 2 --output-tokens 2 --concurrency 1,2")
    assert len({x.body["messages"][1]["content"] for x in mock.served}) == 8


def test_prompts_that_a_server_has_seen_are_noticed(bench):
    flags = f"{SMALL} --cache as-is"
    with Mock(has_cache=True) as mock:
        first, second = (str(bench(mock.url, flags)["warnings"]) for _ in range(2))
    assert "cached whole" not in first
    assert "cached whole" in second


def test_concurrency_is_held(bench):
    with Mock(0.1) as mock:
        [run] = bench(mock.url, SMALL, "--requests", 12, "--concurrency", 3)["runs"]
    assert (run["completed"], mock.most_in_flight) == (12, 3)


def test_an_open_loop_counts_the_wait_in_a_queue(bench):
    with Mock(0.03, slots=1) as mock:
        [run] = bench(mock.url, SMALL, "--requests", 9, "--rate", 1, "--burst", 9)["runs"]
    assert run["ttft_s"]["p50"] >= 5 * 0.03
    assert run["goodput_per_s"] <= run["offered_per_s"] == 1


def test_any_workload_takes_adapters_in_turn(bench):
    with Mock(models=("base", "a", "b")) as mock:
        bench(mock.url, "--cache cold --requests 4 --output-tokens 2 --adapters a,b")
    assert Counter(x.body["model"] for x in mock.served) == {"a": 2, "b": 2}


def test_agents_take_turns_on_adapters_and_broken_outputs_fail(bench):
    flags = "--workload agent --cache cold --requests 12 --concurrency 1 --adapters a,b"
    with Mock(models=("base", "a", "b"), faults={0: "prose", 2: "prose"}) as mock:
        [run] = bench(mock.url, flags)["runs"]
    assert Counter(x.body["model"] for x in mock.served) == {"a": 6, "b": 6}
    assert [len(x.body["messages"]) for x in mock.served[:4]] == [2, 4, 6, 2]
    assert (run["completed"], run["good"], run["output_tokens"]) == (10, 10, 1280)
    assert set(run["failures"]) == {
        "the reply lacks the required tool call",
        "the reply is not JSON",
    }


def test_a_users_check_decides(bench, tmp_path):
    (tmp_path / "c.py").write_text("def ok(request, reply): return 'Sorry' not in reply['content']")
    with Mock(faults={3: "prose"}) as mock:
        [run] = bench(mock.url, SMALL, "--check", f"{tmp_path}/c.py:ok")["runs"]
    assert (run["completed"], run["failures"]) == (3, {"the check refused the reply": 1})


def test_servers_get_the_same_requests_and_other_templates_are_noticed(bench):
    with Mock() as one, Mock() as same, Mock(template_tokens=3) as other:
        urls = [one.url, f"{same.url}/v1/", other.url.removeprefix("http://")]
        results = bench(urls, SMALL, "--concurrency", 1, "--label", "x,y,z")
    assert [x.body for x in one.served] == [x.body for x in other.served]
    [warning] = [x for x in results["warnings"] if "counts differ" in x]
    assert "Prompt" in warning
    assert " on z)" in warning


def test_replies_that_are_cut_short_are_noticed(bench):
    with Mock() as whole, Mock(max_tokens=3) as short:
        results = bench([whole.url, short.url], SMALL, "--label", "whole,short")
    assert [run["output_tokens"] for run in results["runs"]] == [16, 12]
    assert [x.split()[0] for x in results["warnings"] if "ignore_eos" in x] == ["short"]
    assert "Output token counts differ" in str(results["warnings"])


def test_a_price_that_no_limit_was_found_for_is_noticed(bench):
    with Mock() as idle, Mock(faults={5: "503"}) as full:
        flags = f"{SMALL} --concurrency 1,2 --price-per-hour 1 --label idle,full"
        warnings = bench([idle.url, full.url], flags)["warnings"]
    assert [x.split()[0] for x in warnings if "may cost less" in x] == ["idle"]


def test_without_usage_no_tokens_are_invented(bench):
    with Mock(has_usage=False) as mock:
        results = bench(mock.url, SMALL, "--slo", "tpot=9s")
    [run] = results["runs"]
    assert (run["completed"], run["good"], run["output_tokens"]) == (4, 0, None)
    assert "without usage" in results["warnings"][0]


def test_a_trace_keeps_its_timing_and_the_models_that_exist(bench, tmp_path):
    body = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 2}
    lines = [
        {"version": 1, "time": time, "url": "/v1/chat/completions", "body": {**body, "model": name}}
        for time, name in ((50, "elsewhere"), (70, "a"))
    ]
    (path := tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, lines)))
    with Mock(models=("base", "a")) as mock:
        [run] = bench(mock.url, "--speed 100 --trace", path)["runs"]
    assert sorted(x.body["model"] for x in mock.served) == ["a", "base"]
    assert mock.served[0].body["messages"] == body["messages"]
    assert (run["cache"], run["offered_per_s"]) == ("as-is", 5)
    assert run["duration_s"] >= 0.2


def test_a_search_reports_a_rate_that_it_saw_hold(bench):
    with Mock(0.005, slots=1) as mock:
        results = bench(mock.url, SMALL, "--find-capacity", "--slo", "ttft=9s", "--requests", 8)
    sizing, *trials = results["runs"]
    assert sizing["arrivals"] == "concurrency"
    held = [run["load"] for run in trials if not run["missed"]]
    assert [x["rate_per_s"] for x in results["capacity"]] == [max(held, default=None)]


def test_a_silent_server_times_out(bench, refusal):
    with Mock(faults=dict.fromkeys(range(4), "hang")) as mock:
        line = refusal(bench, mock.url, SMALL, "--timeout", 0.1)
    assert line.endswith("every request failed: timed out after 0.1 s")


def test_foreign_text_stays_text_and_the_key_is_never_shown(bench, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret")
    label, page, table = "=1+1<b>[red]\x1b[2J", tmp_path / "r.html", tmp_path / "r.csv"
    with Mock(key="sk-secret", faults={0: "503 <script>sk-secret"}) as mock:
        flags = f"{SMALL} --price-per-hour 2 --peak-rate 1 --max-error-rate 0.5"
        results = bench(mock.url, flags, "--label", label, "--html", page, "--csv", table)
    shown, html = "".join(capsys.readouterr()), page.read_text()
    [row] = csv.DictReader(table.read_text().splitlines())
    assert "sk-secret" not in shown + html + table.read_text() + json.dumps(results)
    assert r"=1+1<b>[red]\x1b[2J" in shown
    assert "\x1b[2J" not in shown + html
    assert "<b>" not in html
    assert "&lt;script&gt;[key]" in html
    assert html.count("<circle") == 4
    assert (row["server"][:3], row["completed"]) == ("'=1", "3")
    assert float(row["ttft_p95_s"]) == results["runs"][0]["ttft_s"]["p95"]


@pytest.mark.parametrize("width", [60, 80, 120])
def test_a_narrow_terminal_breaks_no_figure(bench, capsys, monkeypatch, width):
    with Mock() as mock:
        flags = "--requests 2 --concurrency 1 --price-per-hour 2 --peak-rate 9000 --label here"
        results = Results(**bench(mock.url, flags))
    capsys.readouterr()
    monkeypatch.setattr(terminal, "UNLIMITED_WIDTH", width)
    terminal.print_results(results.model_copy(update={"warnings": []}), sys.stdout)
    shown = capsys.readouterr().out
    assert max(map(len, shown.splitlines())) <= width
    for table in (*run_tables(results), *answer_tables(results)):
        assert all(cell in shown for row in table.rows for cell in row[table.num_labels :])


def test_a_wrong_address_key_or_model_is_one_line(bench, refusal):
    with socket.socket() as closed, Mock(key="right") as mock:
        closed.bind(("127.0.0.1", 0))
        assert "cannot reach" in refusal(bench, f"127.0.0.1:{closed.getsockname()[1]}", "")
        assert "needs an API key" in refusal(bench, mock.url, "")
        line = refusal(bench, mock.url, "--api-key sk-secret")
        assert "refused the API key" in line
        assert "sk-secret" not in line + refusal(
            bench, mock.url.replace("//", "//a:sk-secret@"), ""
        )
        assert "does not serve 'x'" in refusal(bench, mock.url, "--api-key right --model x")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--slo ttft=2", "with a unit"),
        ("--rate 0", "above 0"),
        ("--rate 1 --concurrency 2", "choose one"),
        ("--find-capacity", "needs --slo"),
        ("--model a,b", "one for each"),
        ("--check none.py:f", "cannot load the check"),
        ("--html no/such/folder.html", "cannot write"),
        ("--trace t.jsonl --csv t.jsonl", "a file of their own"),
    ],
)
def test_bad_flags_are_refused_before_anything_is_sent(bench, refusal, flags, cause):
    with Mock() as mock:
        assert cause in refusal(bench, mock.url, flags)
    assert not mock.served


def test_ctrl_c_keeps_the_results_so_far():
    with Mock(faults={6: "hang"}) as mock:
        command = [sys.executable, "-m", "sapwood", "bench", mock.url, "--json"]
        command += ["--requests", "4", "--concurrency", "1"]
        # A run in the background ignores SIGINT, and its children would too.
        hears = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
        with subprocess.Popen(command, stdout=subprocess.PIPE, preexec_fn=hears) as process:
            try:
                wait_until(lambda: len(mock.served) == 7)
                process.send_signal(signal.SIGINT)
                results = json.loads(process.communicate(timeout=60)[0])
            finally:
                process.kill()
    assert (process.returncode, results["interrupted"]) == (130, True)
    ends = [
        (x["completed"], x["failed"], x["abandoned"], x["interrupted"]) for x in results["runs"]
    ]
    assert ends == [(4, 0, 0, False), (2, 0, 1, True)]

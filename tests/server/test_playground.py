"""The page in headless Chromium, on a server that has a key."""

import json
import re
import shutil
import subprocess
import sys

import pytest

from tests.support.http import read_port

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
expect.set_options(timeout=60_000)

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH")

OFFLINE = "--disable-gpu --disable-quic --no-first-run --disable-background-networking"
OFFLINE += " --disable-component-update --disable-sync"
KEY = "sk-playground"
MARKUP = "<img src=x onerror=alert(1)><b>é</b>"


@pytest.fixture(scope="module")
def url(smollm):
    command = [sys.executable, "-m", "sapwood", "serve", smollm, "--port", "0", "--api-key", KEY]
    command += ["--device", "cpu", "--threads", "1", "--kv-cache-memory-bytes", "50M"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            yield f"http://127.0.0.1:{read_port(server)[0]}/"
        finally:
            server.kill()


@pytest.fixture(scope="module")
def browser():
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=CHROMIUM, args=OFFLINE.split())


@pytest.fixture
def page(browser, url):
    """Fails a test whose page throws, breaks its policy or asks for anything from elsewhere."""
    faults = []
    with browser.new_page() as page:
        page.on("pageerror", faults.append)
        page.on("console", lambda x: "Content Security Policy" in x.text and faults.append(x.text))
        page.on("request", lambda x: x.url.startswith(url) or faults.append(x.url))
        page.goto(url)
        page.get_by_label("API key").fill(KEY)
        page.get_by_label("Temperature").fill("0")
        yield page
    assert not faults


def send(page, text):
    page.get_by_label("Message").fill(text)
    page.get_by_label("Message").press("Enter")


def test_a_chat_shows_its_timing_and_its_reuse_of_the_cache(page):
    expect(page.get_by_role("status")).to_have_text("Connected")
    page.get_by_label("Token limit").fill("4")
    counts = []
    for turn, text in enumerate(["Name a tree.", "And another."]):
        send(page, text)
        facts = page.locator(".facts").nth(turn)
        expect(facts).to_contain_text(re.compile(r"first token \d.*4 tokens in \d.*tokens/s.*cut"))
        counts.append(map(int, re.search(r"(\d+) of (\d+) prompt", facts.inner_text()).groups()))
    (_, first_prompt), (cached, prompt) = counts
    assert first_prompt < cached < prompt
    expect(page.locator(".hitRate")).to_have_text(re.compile(r"[1-9][\d.]*%"))


def test_a_reply_streams_into_the_plots_and_can_be_stopped(page):
    page.get_by_label("JSON schema").fill('{"type": "string", "minLength": 5000}')
    page.get_by_label("Token limit").fill("1500")
    send(page, "Write a story.")
    expect(page.locator(".content")).not_to_be_empty()
    expect(page.locator(".running")).to_have_text("1")
    for name in ("output", "used"):
        expect(page.locator(f".{name}")).to_have_text(re.compile("[1-9]"))
    heights = re.findall(r",(\S+)", page.locator("polyline").first.get_attribute("points"))
    assert len(set(heights)) > 1
    page.get_by_role("button", name="Stop").click()
    expect(page.locator(".facts")).to_contain_text(re.compile("cached.*stopped"))
    expect(page.locator(".running")).to_have_text("0")


def test_a_schema_binds_the_reply_and_markup_stays_text(page):
    page.get_by_label("JSON schema").fill(json.dumps({"const": MARKUP}))
    send(page, MARKUP)
    expect(page.locator(".facts")).to_contain_text("cached")
    assert json.loads(page.locator(".content").inner_text()) == MARKUP
    assert page.locator(".question").inner_text() == MARKUP
    assert not page.locator("main img, main b").count()


def test_a_refusal_names_its_cause_and_keeps_the_message(page):
    for field, text, cause in [
        ("JSON schema", "{", "The schema is not JSON"),
        ("JSON schema", '{"type": "tree"}', "tree"),
        ("API key", "wrong", "refused this API key"),
        ("API key", "", "needs an API key"),
    ]:
        page.get_by_label(field).fill(text)
        send(page, "Hello")
        expect(page.get_by_role("alert")).to_contain_text(cause)
        expect(page.get_by_label("Message")).to_have_value("Hello")
    expect(page.get_by_role("status")).to_contain_text("needs an API key")
    assert not page.locator("article").count()


def test_the_policy_lets_no_other_script_run(browser, url):
    with browser.new_page() as page:
        page.goto(url)
        page.evaluate("""() => {
            const anything = trustedTypes.createPolicy("test", {createScript: (text) => text});
            const script = document.createElement("script");
            script.text = anything.createScript("document.title = 'ran'");
            document.body.append(script);
        }""")
        assert page.title() == "Sapwood playground"

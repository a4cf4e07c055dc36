import json

import pytest

from sapwood.cli.main import main


@pytest.fixture(autouse=True)
def no_ambient_key(monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)


@pytest.fixture
def bench(tmp_path):
    """Runs the command with flags as one string and any further arguments. Returns its JSON."""

    def run(urls, flags, *more):
        urls, path = [urls] if isinstance(urls, str) else urls, tmp_path / "results.json"
        main(["bench", *urls, "--json", str(path), *flags.split(), *map(str, more)])
        return json.loads(path.read_text())

    return run


@pytest.fixture
def refusal():
    """Calls a function that must exit with one line of error, and returns the line."""

    def run(function, *arguments):
        with pytest.raises(SystemExit, match=r"^sapwood: error: [^\n]+$") as caught:
            function(*arguments)
        return str(caught.value)

    return run

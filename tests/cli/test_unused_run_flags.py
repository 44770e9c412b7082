"""`powertrain run` warns of flags that have had no effect."""

import pytest

from powertrain.cli.main import main


@pytest.mark.once
@pytest.mark.parametrize(
    ("body", "before", "after", "words"),
    [
        ("pass", ["--engine=ddp"], [], "started no Runner"),
        ("raise SystemExit(0)", ["--seed=1"], [], "started no Runner"),
        ("from jobs import Classifier; Classifier().run()", [], ["--engine", "ddp"], "run --engine=ddp"),
        ("from jobs import Classifier; Classifier().run()", ["--engine=cpu"], ["--engine=vllm"], None),
        ("pass", [], [], None),
    ],
)
def test_run_says_when_its_flags_come_to_nothing(body, before, after, words, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["powertrain"])
    monkeypatch.syspath_prepend(tmp_path)
    (script := tmp_path / "script.py").write_text(body)
    try:
        assert main(["run", *before, str(script), *after]) == 0
    except SystemExit as end:
        assert end.code == 0
    errors = capsys.readouterr().err
    assert words in errors if words else "warning" not in errors

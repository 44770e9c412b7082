"""A config past the limits is refused before it is expanded."""

import pytest

import powertrain as pt
from powertrain import utils
from powertrain.config.read import read_config

pytestmark = pytest.mark.once


def tenfold(first, line, reference):
    """Twelve lines, each of which holds the one before it ten times."""
    return first + "".join(line.format(n=n, items=reference.format(n=n - 1) * 10) for n in range(1, 12))


TOO_LARGE = {
    "aliases": (tenfold("_0: &a0 [x]\n", "_{n}: &a{n} [{items}]\n", "*a{n},"), "100,000 keys"),
    "merges": (tenfold("_0: &a0 {x: 1}\n", "_{n}: &a{n} {{<<: [{items}]}}\n", "*a{n},"), "100,000 keys"),
    "references": (tenfold("_0: [x]\n", "_{n}: [{items}]\n", "'${{_{n}}}',"), "100,000 keys"),
    "relative text": (tenfold("_g:\n a0: x\n", " a{n}: '{items}'\n", "${{.a{n}}}"), "100,000 keys"),
    "resolvers": (tenfold("_0: x\n", "_{n}: '{items}'\n", "${{oc.select:_{n}}}"), "100,000 keys"),
    "variables": (
        tenfold("v0: {_var_: a0, x: 1}\n", "v{n}: {{_var_: a{n}, x: [{items}]}}\n", "{{_var_: a{n}}},")
        + "run: [{_call_: train, hparams: {_var_: a11}}]\n",
        "100,000 keys",
    ),
    "long text": ("_a: &a " + "x" * 50_000 + "\n_b: [" + "*a," * 100 + "]\n", "4 MiB"),
    "size": ("#" * (4 * 2**20 + 1), "larger than the limit of 4 MiB"),
    "nesting": ("_a: " + "[" * 5000 + "]" * 5000 + "\n", "40 levels"),
    "nested aliases": ("_0: &a0 []\n" + "".join(f"_{n}: &a{n} [*a{n - 1}]\n" for n in range(1, 400)), "40 levels"),
    "alias in itself": ("_a: &a {<<: *a}\n", "no end"),
    "circle": ("_a: ['${_b}']\n_b: ['${_a}']\n", "circle"),
}


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    return tmp_path / "run.yaml"


@pytest.mark.parametrize("name", TOO_LARGE)
def test_a_config_past_a_limit_is_refused(name, file):
    text, words = TOO_LARGE[name]
    file.write_text(text + "seed: 1\n")
    with pytest.raises(pt.ConfigError, match=f"run.yaml.*{words}"):
        read_config(str(file))


def test_overrides_and_load_config_have_the_same_limits(file):
    file.write_text("seed: 1\n")
    for override in ("hparams=" + "[" * 5000 + "]" * 5000, "hparams" + ".a" * 5000 + "=1"):
        with pytest.raises(pt.ConfigError, match="40 levels"):
            read_config(str(file), [override])
    file.write_text("a: &a [*a]\n")
    with pytest.raises(pt.ConfigError, match=r"run\.yaml.*no end"):
        utils.load_config(file)


def test_a_config_at_the_limit_of_nesting_is_read(file):
    file.write_text("_a: &a " + "[" * 38 + "1" + "]" * 38 + "\nhparams: {alias: *a, reference: '${_a}'}\n")
    hparams = read_config(str(file)).values["hparams"]
    assert str(hparams["alias"]) == str(hparams["reference"]) == "[" * 38 + "1" + "]" * 38


def test_another_trainers_setting_is_answered_with_ours(file):
    file.write_text("devices: 2\n")
    with pytest.raises(pt.ConfigError, match=r"devices.*use engine\.nproc"):
        read_config(str(file))

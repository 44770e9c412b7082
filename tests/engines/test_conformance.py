import functools

import pytest
import torch
from jobs import ON_A_CPU

import powertrain as pt
from powertrain.backends.ddp import DDP
from powertrain.conformance import check_engine
from powertrain.conformance.cases import CASES
from powertrain.conformance.check import check_together
from powertrain.engines.registry import PRESETS


def refused_by(name):
    if name.startswith("xla"):
        return {"sparse gradients"}
    if name.startswith(("ds-", "fs-", "colossal-")) and name != "fs-pp":
        return {"manual steps", "LBFGS", "several losses", "sparse gradients"}
    return {"manual steps", "LBFGS"} if "fsdp" in name or name in ("tp", "pp") else set()


def assert_conforms(name, nproc, **options):
    assert_passed(check_engine(pt.get_engine(name, device="cpu", nproc=nproc, **options), nproc))


def assert_passed(report):
    assert report.passed, str(report)
    assert len(report.results) == len(CASES)
    assert {result.case for result in report.results if result.status == "refused"} == refused_by(report.engine)


# These differ from another engine only in their default precision, which each case sets for itself.
WITH_AMP = [name for name in PRESETS if "amp" in name]
IN_THIS_PROCESS = ("de", "amp", "dp", "amp-dp", "fs-pp", "xla", "xla-ddp", "apex", "apex-dp")


def launch_of(name):
    """Importing a library takes as long as its cases do, so its engines share their processes."""
    return name if name in IN_THIS_PROCESS else PRESETS[name].library.module + " with amp" * (name in WITH_AMP)


def sharing_launches(names, marks=lambda name: []):
    return [
        pytest.param(name, marks=[pytest.mark.xdist_group(f"conformance of {launch_of(name)}"), *marks(name)])
        for name in names
    ]


def shared_report(request, device, nproc):
    """Of the engine that the test names. The selected engines of its launch are checked with it."""
    name = request.node.callspec.params["name"]
    items = (item for item in request.session.items if item.function is request.function)
    names = [other for item in items if launch_of(other := item.callspec.params["name"]) == launch_of(name)]
    reports = _reports_of(tuple(names), device, nproc)
    if isinstance(reports, Exception):
        raise reports
    return reports[names.index(name)]


@functools.cache
def _reports_of(names, device, nproc):
    try:
        return check_together([pt.get_engine(name, device=device, nproc=nproc) for name in names])
    except Exception as error:
        return error


def lanes_of(name):
    return [pytest.mark.once, pytest.mark.slow] if name in WITH_AMP else [pytest.mark.every_torch]


@pytest.mark.parametrize("name", sharing_launches(ON_A_CPU, lanes_of))
def test_engine_conforms_on_two_processes(name, request):
    assert_passed(shared_report(request, "cpu", 2))


@pytest.mark.full
@pytest.mark.parametrize("nproc", [1, 3])
@pytest.mark.parametrize("name", [name for name in ON_A_CPU if name not in ("de", "amp", "dp", "amp-dp", "xla")])
def test_engine_conforms_on_other_counts(name, nproc):
    assert_conforms(name, nproc)


@pytest.mark.full
@pytest.mark.parametrize(
    "options",
    [{"tp": 2}, {"tp": 2, "shard": True}, {"tp": "2x2"}, {"pp": 2}, {"pp": 2, "shard": True}, {"tp": 2, "pp": 2}],
    ids=str,
)
def test_a_hybrid_conforms(options):
    assert_conforms("tp" if "tp" in options else "pp", 4, **options)


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("fsdp", {"offload": "cpu", "lazy_init": True, "activation_checkpointing": True}),
        ("ds-zero1", {"offload": "cpu", "cpu_adam": False}),
        ("ds-zero2", {"offload": "cpu"}),
        ("ds-zero3", {"offload": "cpu", "lazy_init": True}),
    ],
    ids=str,
)
def test_offload_conforms(name, options):
    assert_conforms(name, 2, **options)


def test_a_layer_that_an_engine_declares_to_differ_is_left_out_and_no_more():
    cases = ["resume from one device", "sync_bn", "micro-batches"]
    report = check_engine(DrawsOtherMasks(device="cpu"), cases=cases)
    assert [result.status for result in report.results] == ["passed", "passed", "failed"]

    class Declares(DrawsOtherMasks):
        differing_layers = ("dropout",)

    report = check_engine(Declares(device="cpu"), cases=cases)
    assert report.passed
    assert [result.detail[:16] for result in report.results] == ["", "", "without dropout,"]

    class AlsoForgets(Declares, ForgetsOptimizerState):
        pass

    assert not check_engine(AlsoForgets(device="cpu"), cases=cases).passed


@pytest.mark.slow
@pytest.mark.library
def test_a_pipeline_in_chunks_conforms_but_for_what_it_declares():
    assert_conforms("fs-pp", 2, chunks=2)


class DrawsOtherMasks(pt.Engine):
    def seed(self, seed):
        super().seed(seed + (self.micro_batch is not None))


class DoublesGradients(pt.Engine):
    def _backward(self, loss, retain_graph):
        super()._backward(loss * 2, retain_graph)


class ForgetsOptimizerState(pt.Engine):
    def prepare(self, work):
        for optimizer in work.optimizers.values():
            optimizer.state.clear()
        super().prepare(work)


class UpdatesIn16Bits(pt.Engine):
    def update(self, closure=None):
        super().update(closure)
        for parameter in self.work.model.parameters() if self.precision == "bf16" else ():
            parameter.data = parameter.data.bfloat16().float()


class IgnoresPrecision(pt.Engine):
    def autocast(self):
        return torch.enable_grad() if self.context.step.train else torch.no_grad()


class RefusesWithoutDeclaring(pt.Engine):
    def backward(self, loss, **options):
        raise pt.UnsupportedError("not today")


class AveragesMicroBatchesEqually(DDP):
    def forward_backward(self, step):
        forward = step.user_forward
        step.user_forward = lambda one: {name: loss._replace(weight=1.0) for name, loss in forward(one).items()}
        super().forward_backward(step)


@pytest.mark.parametrize(
    ("kind", "case", "sign"),
    [
        (DoublesGradients, "SGD, two groups", "grad_norm"),
        (DoublesGradients, "AdamW, two groups, clipping", "grad_norm"),
        (ForgetsOptimizerState, "resume from one device", "differs"),
        (UpdatesIn16Bits, "bf16 keeps 100 updates of 1e-4", "differs by 1.0e-02"),
        (IgnoresPrecision, "bf16", "bits"),
        (RefusesWithoutDeclaring, "manual steps", "not today"),
        (functools.partial(pt.Engine, strategy=AveragesMicroBatchesEqually), "masked tokens, tied weights", "differs"),
    ],
)
def test_a_wrong_engine_fails(kind, case, sign):
    report = check_engine(kind(device="cpu"), 2, cases=[case])
    assert not report.passed
    assert sign in report.results[0].detail


def test_another_packages_engine_is_checked_by_name(tmp_path, monkeypatch):
    (tmp_path / "other.py").write_text("import powertrain as pt\nclass Other(pt.Engine): pass\n")
    info = tmp_path / "other-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: other\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[powertrain.engines]\nother = other:Other\nghost = no_such_module:Ghost\n")
    monkeypatch.syspath_prepend(tmp_path)
    report = check_engine("other", cases=["micro-batches"])
    assert [result.status for result in report.results] == ["passed"]
    with pytest.raises(pt.UnsupportedError, match="no_such_module"):
        pt.get_engine("ghost")

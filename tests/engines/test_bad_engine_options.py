"""A wrong engine name or option is refused with the fix."""

import pytest

import powertrain as pt


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        ("dpp", {}, "Did you mean 'ddp'"),
        ("amp_ddp", {}, "Did you mean 'amp-ddp'"),
        ("ddp", {"bucket_cap": 5}, "Did you mean 'bucket_cap_mb'"),
        ("de", {"precision": "half"}, "one of 'fp32', 'bf16', 'fp16'"),
        ("ddp", {"nproc": 0}, "whole number from 1"),
        ("de", {"sync_bn": "yes"}, "True or False"),
        ("de", {"device": "gpu"}, "Unknown device 'gpu'"),
        ("de", {"device": "cuda:99"}, "cuda:99 was asked for"),
        ("ddp", {"backend": "glo"}, "Did you mean 'gloo'"),
        ("ddp", {"backend": "nccl", "device": "cpu"}, "cannot serve cpu"),
        ("tp", {"reshard_after_forward": False}, "reshard_after_forward needs the option shard=true"),
        pytest.param("ds-zero1", {"stage": 2}, "is stage 1", marks=pytest.mark.library),
        ("ddp", {"nnodes": 2}, "--master-addr"),
        ("ddp", {"nproc": 1, "nnodes": 2, "world_size": 3}, "contradicts"),
        ("ddp", {"nproc": 1, "nnodes": 2, "node_rank": 2}, "ranks 2 to 2 of a job of 2"),
    ],
)
def test_a_wrong_engine_name_or_option_is_refused_with_the_fix(name, options, words):
    with pytest.raises(pt.PowertrainError, match=words):
        pt.get_engine(name, **options)


@pytest.mark.once
@pytest.mark.parametrize(
    ("name", "options"),
    [("ddp", {"nproc": 10**12}), ("auto", {"nproc": 10**6}), ("tp", {"tp": 10**6}), ("ddp", {"nnodes": 10**12})],
)
def test_a_huge_process_count_is_refused_before_any_starts(name, options, monkeypatch):
    monkeypatch.setattr("powertrain.strategy.multi_process.spawn", lambda *_: pytest.fail("it would start them"))
    with pytest.raises(pt.ConfigError, match=r"past the limit of \d+ processes|from 1 to 1,048,576"):
        pt.get_engine(name, **options).launch(int)

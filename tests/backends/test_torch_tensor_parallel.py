"""Why tp has layers of its own: what torch's parallelize_module gets wrong. A test fails once torch gets it right."""

import contextlib

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

pytestmark = pytest.mark.engines("tp:2")


def parallelized(engine, module, plan):
    return parallelize_module(module, DeviceMesh.from_group(torch.distributed.group.WORLD, engine.device.type), plan)


def pair(engine, width=6):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, 3)).to(engine.device)


def parallel_pair(engine, width=6):
    return parallelized(engine, pair(engine, width), {"0": ColwiseParallel(), "2": RowwiseParallel()})


def inputs(engine):
    return torch.linspace(-1, 1, 20, device=engine.device).view(5, 4).requires_grad_()


def test_second_derivatives_are_wrong_without_an_error(engine):
    def gradient(model, penalty):
        x = inputs(engine)
        loss = model(x).square().sum()
        (slopes,) = torch.autograd.grad(loss, x, create_graph=True)
        (loss + penalty * slopes.square().sum()).backward()
        return model[0].weight.grad

    torch.testing.assert_close(gradient(parallel_pair(engine), 0).full_tensor(), gradient(pair(engine), 0))
    assert not torch.allclose(gradient(parallel_pair(engine), 1).full_tensor(), gradient(pair(engine), 1), atol=0.01)


def test_an_output_cannot_be_changed_in_place(engine):
    layer = parallelized(engine, pair(engine)[0], ColwiseParallel())
    with pytest.raises(RuntimeError, match="is a view and is being modified inplace"):
        layer(inputs(engine)).relu_()


def test_a_missing_gradient_fails_or_becomes_zeros(engine):
    class Unused(torch.autograd.Function):  # as an activation that a later pipeline stage does not use
        forward = staticmethod(lambda _, x: x.new_zeros(()))
        backward = staticmethod(lambda *_: None)

    model = parallel_pair(engine)
    with contextlib.suppress(AttributeError):
        Unused.apply(model(inputs(engine))).backward()
        assert model[0].weight.grad is not None


def test_an_uneven_pair_fails(engine):
    with pytest.raises(RuntimeError, match="Sharding propagation failed"):
        parallel_pair(engine, width=7)(inputs(engine))


def test_a_sharded_embedding_gets_a_full_gradient_and_takes_tokens_that_it_lacks(engine):
    table = parallelized(engine, nn.Embedding(8, 4, device=engine.device), RowwiseParallel(input_layouts=Replicate()))
    table(torch.tensor([1, 6], device=engine.device)).sum().backward()
    assert (len(table.weight.to_local()), len(table.weight.grad.to_local())) == (4, 8)
    assert not table(torch.tensor([9], device=engine.device)).any()


def test_a_grid_and_other_linear_layers_are_refused(engine):
    with pytest.raises(ValueError, match=r"1D DeviceMesh|device_mesh\.ndim"):
        parallelize_module(pair(engine)[0], DeviceMesh(engine.device.type, [[0, 1]]), ColwiseParallel())
    with pytest.raises(NotImplementedError, match=r"only support nn\.Linear"):
        parallelized(engine, nn.Bilinear(2, 2, 2), ColwiseParallel())

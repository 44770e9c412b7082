"""Batches on their way to a device."""

import pytest
import torch

from powertrain.compute.devices import move_batch, pin


@pytest.mark.gpu
def test_pinning_takes_only_a_views_own_elements():
    corpus = torch.arange(4000.0).view(4, 1000)
    for view in (corpus[:, 10:20], corpus[0, :3].expand(5, 3), corpus.T, corpus[1:]):
        pinned = pin(view)
        assert pinned.is_pinned() and torch.equal(pinned, view)
        assert pinned.untyped_storage().nbytes() == view.nbytes
    assert pin(corpus.T).stride() == corpus.T.stride()


def test_a_batch_reaches_mps_without_float64(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "to", lambda tensor, device: tensor)
    moved = move_batch([torch.ones(1, dtype=torch.float64), torch.tensor([1])], torch.device("mps"))
    assert [tensor.dtype for tensor in moved] == [torch.float32, torch.int64]

"""Moving a batch to a device."""

import torch
from torch.nn.utils.rnn import pack_sequence

from powertrain.compute.devices import move_batch


def test_a_packed_sequence_keeps_its_sizes_on_the_host():
    moved = move_batch([pack_sequence([torch.ones(2), torch.ones(1)])], torch.device("meta"))[0]
    assert (moved.data.is_meta, moved.batch_sizes.is_cpu) == (True, True)

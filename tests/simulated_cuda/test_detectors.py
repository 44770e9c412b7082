"""A planted bug for each detector, beside the corrected code. Those of collectives are in test_two_processes.py."""

import copy
import pickle

import pytest
import torch
from torch import nn

from simulated_cuda import host_waits, is_active

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not is_active(), reason="tests the simulation")]

KIND = torch.accelerator.current_accelerator().type if is_active() else "cpu"
gpu = torch.get_device_module(KIND)
two_devices = pytest.mark.skipif(gpu.device_count() < 2, reason="needs two devices")


@pytest.fixture(autouse=True)
def idle_device():
    gpu.synchronize()
    yield
    gpu.synchronize()


def ones(device=KIND):
    return torch.ones(4, device=device)


# Devices


def test_a_batch_left_on_the_host():
    model, batch = nn.Linear(4, 2).to(KIND), torch.ones(3, 4)
    with pytest.raises(RuntimeError, match=f"same device, .* {KIND}:0 and cpu"):
        model(batch)
    assert model(batch.to(KIND)).device.type == KIND


def test_a_host_scalar_may_be_read_but_not_written():
    total = torch.zeros(())
    with pytest.raises(RuntimeError, match="same device"):
        total += ones().sum()
    assert total + ones().sum() == 4


@two_devices
def test_a_tensor_on_another_device():
    with pytest.raises(RuntimeError, match=f"same device, .* {KIND}:0 and {KIND}:1"):
        ones() + ones(f"{KIND}:1")
    assert (ones() + ones(f"{KIND}:1").to(f"{KIND}:0")).tolist() == [2] * 4


def test_a_device_that_is_not_there():
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        ones(f"{KIND}:{gpu.device_count()}")
    assert ones(f"{KIND}:{gpu.device_count() - 1}").sum() == 4


@two_devices
def test_a_tensor_that_is_made_outside_its_devices_context():
    with gpu.device(1):
        inside = ones()
    with pytest.raises(RuntimeError, match="same device"):
        inside + ones()
    with gpu.device(inside.device):
        assert (inside + ones()).tolist() == [2] * 4


def test_numpy():
    with pytest.raises(TypeError, match="to numpy"):
        ones().numpy()
    assert ones().cpu().numpy().sum() == 4


@two_devices
def test_a_pickle_lands_on_the_senders_device():
    received = pickle.loads(pickle.dumps(ones(f"{KIND}:1")))
    with pytest.raises(RuntimeError, match="same device"):
        ones() + received
    assert (ones() + received.to(f"{KIND}:0")).tolist() == [2] * 4


# Random numbers


@pytest.mark.parametrize(("device", "other"), [(KIND, "cpu"), ("cpu", KIND)])
def test_a_generator_of_another_device(device, other):
    with pytest.raises(RuntimeError, match="device type for generator"):
        torch.randn(2, device=device, generator=torch.Generator(other))
    assert torch.randn(2, device=device, generator=torch.Generator(device)).isfinite().all()


def test_only_the_hosts_random_state_is_restored():
    host_state, device_state = torch.get_rng_state(), gpu.get_rng_state()
    drawn = torch.rand(8, device=KIND)
    torch.set_rng_state(host_state)
    assert not torch.equal(torch.rand(8, device=KIND), drawn)
    gpu.set_rng_state(device_state)
    assert torch.equal(torch.rand(8, device=KIND), drawn)


@two_devices
def test_only_the_current_device_is_seeded():
    def draw_on_the_second(seed_function):
        seed_function(0)
        return torch.rand(8, device=f"{KIND}:1").tolist()

    assert draw_on_the_second(gpu.manual_seed) != draw_on_the_second(gpu.manual_seed)
    assert draw_on_the_second(gpu.manual_seed_all) == draw_on_the_second(gpu.manual_seed_all)


def test_a_seed_gives_other_numbers_than_on_the_host():
    def draw(device):
        torch.manual_seed(0)
        return torch.rand(8, device=device).tolist()

    assert draw(KIND) != draw("cpu")
    assert draw(KIND) == draw(KIND)


# Memory


def test_out_of_memory():
    free, _ = gpu.mem_get_info()
    with pytest.raises(torch.OutOfMemoryError, match="out of memory"):
        torch.empty(free + 1, dtype=torch.uint8, device=KIND)
    assert torch.empty(1024, dtype=torch.uint8, device=KIND).numel() == 1024


def test_memory_that_is_kept_is_counted():
    before = gpu.memory_allocated()
    gpu.reset_peak_memory_stats()
    kept = [torch.empty(1024, dtype=torch.uint8, device=KIND) for _ in range(3)]
    assert gpu.memory_allocated() - before == 3 * 1024
    del kept
    assert gpu.memory_allocated() == before
    assert gpu.max_memory_allocated() - before == 3 * 1024


def test_memory_that_is_read_before_it_is_written():
    assert torch.empty(4, device=KIND).add_(1).isnan().all()
    assert torch.zeros(4, device=KIND).add_(1).tolist() == [1] * 4


def test_a_storage_that_is_freed():
    weight = ones()
    weight.untyped_storage().resize_(0)  # as FSDP does
    with pytest.raises(RuntimeError, match="the storage is freed"):
        weight + 1
    weight.untyped_storage().resize_(weight.nbytes)
    assert (weight.fill_(1) + 1).tolist() == [2] * 4


# Waits of the host

WAITS = {  # what waits, and a way that does not
    "item": (lambda x: x.sum().item(), lambda x: x.sum()),
    "tolist": (lambda x: x.tolist(), copy.deepcopy),
    "if": (lambda x: x if x.any() else -x, lambda x: torch.where(x.any(), x, -x)),
    "mask": (lambda x: x[x > 0].sum(), lambda x: (x * (x > 0)).sum()),
    "to the host": (lambda x: x.cpu(), lambda x: x.to("cpu", non_blocking=True)),
    "to the device": (lambda x: torch.tensor([1.0], device=KIND), lambda x: torch.full([1], 1.0, device=KIND)),
    "repeat": (lambda x: x.repeat_interleave(x.long()), lambda x: x.repeat_interleave(x.long(), output_size=4)),
    "synchronize": (lambda x: gpu.synchronize(), lambda x: gpu.Stream().wait_stream(gpu.current_stream())),
}


@pytest.mark.parametrize("way", WAITS)
def test_a_hidden_wait_is_counted(way):
    def count(function):
        x, before = ones(), host_waits()
        function(x)
        return host_waits() - before

    waiting, corrected = WAITS[way]
    assert count(waiting) == 1
    assert count(corrected) == 0


def test_sync_debug_mode():
    try:
        gpu.set_sync_debug_mode("warn")
        with pytest.warns(UserWarning, match="synchronizing"):
            ones().sum().item()
        gpu.set_sync_debug_mode("error")
        with pytest.raises(RuntimeError, match="synchronizing"):
            ones().sum().item()
        total = ones().sum()
    finally:
        gpu.set_sync_debug_mode("default")
    assert total == 4


def test_a_stream_that_is_not_waited_for_is_still_busy():
    stream = gpu.current_stream()
    gpu._sleep(10**8)
    assert not stream.query()
    assert stream.query()  # or a loop that polls would never end

    gpu._sleep(10**8)
    stream.synchronize()
    assert stream.query()


# Streams


def test_a_read_of_what_another_stream_is_writing():
    side = gpu.Stream()
    with gpu.stream(side):
        x = ones()
    with pytest.raises(RuntimeError, match=f"Stream race: sum reads on stream 0 what .* on stream {side.stream_id}"):
        x.sum()
    gpu.current_stream().wait_stream(side)
    assert x.sum() == 4


def test_a_write_to_what_another_stream_is_reading():
    x, side = ones(), gpu.Stream()
    side.wait_stream(gpu.current_stream())
    with gpu.stream(side):
        x.sum()
    with pytest.raises(RuntimeError, match=r"Stream race: .* writes on stream 0 what sum reads"):
        x.zero_()
    gpu.current_stream().wait_event(side.record_event())
    assert x.zero_().sum() == 0


def test_an_event_that_is_recorded_too_early():
    side = gpu.Stream()
    with gpu.stream(side):
        early = side.record_event()
        x = ones()
        late = side.record_event()
    early.wait()
    with pytest.raises(RuntimeError, match="Stream race"):
        x.sum()
    late.wait()
    assert x.sum() == 4


def test_two_streams_may_write_separate_parts():
    x, side = ones(), gpu.Stream()
    side.wait_stream(gpu.current_stream())
    with gpu.stream(side):
        x[:2].fill_(2)
    with pytest.raises(RuntimeError, match="Stream race"):
        x[1:].fill_(3)
    x[2:].fill_(3)
    side.synchronize()
    assert x.tolist() == [2, 2, 3, 3]


def test_a_missing_record_stream():
    def total_of_two_batches(records):
        side, total = gpu.Stream(), 0
        for _ in range(2):
            with gpu.stream(side):
                batch = ones()
            gpu.current_stream().wait_stream(side)
            if records:
                batch.record_stream(gpu.current_stream())
            total = total + batch.sum()
            del batch
        return total

    with pytest.raises(RuntimeError, match="given out again while sum on stream 0 may still use it"):
        total_of_two_batches(records=False)
    assert total_of_two_batches(records=True) == 8


# Pinned memory


def test_pinned_memory_that_is_reused_too_early():
    pinned = torch.ones(4).pin_memory()
    pinned.to(KIND, non_blocking=True)
    pinned.fill_(2)
    with pytest.raises(RuntimeError, match="changed pinned memory"):
        gpu.synchronize()

    sent = pinned.to(KIND, non_blocking=True)
    gpu.synchronize()
    pinned.fill_(3)
    assert sent.tolist() == [2] * 4


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_a_copy_to_the_host_that_is_read_too_early(dtype):
    received = ones().to(dtype).to("cpu", non_blocking=True)
    assert not (received == 1).any()
    gpu.synchronize()
    assert received.tolist() == [1] * 4


def test_the_device_may_read_back_what_it_has_sent_without_the_host_waiting():
    offloaded = ones().to("cpu", non_blocking=True)
    assert offloaded.to(KIND, non_blocking=True).tolist() == [1] * 4

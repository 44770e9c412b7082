"""Loading weights and calling the model from an event, on all ranks or on one."""

import copy

import pytest
import torch
from jobs import Scripted, also_in_full, assert_same, classify, each_family, mlp, on, plain_loop, points, train
from torch.utils.data import DataLoader

import powertrain as pt

LOADER = DataLoader(points(13), 6)


@each_family
def test_weights_can_be_loaded_during_a_run(engine):
    def go_back(runner):
        if runner.step == 1:
            with runner.engine.full_parameters():
                runner.model.load_state_dict(mlp().state_dict())

    model = train(engine, classify, mlp(), LOADER, callbacks=[on(step_end=go_back)]).model
    assert_same(model, plain_loop(mlp(), list(LOADER)[1:]))


@each_family
def test_one_rank_alone_may_call_the_model_in_an_event(engine):
    outputs = []

    def sample(runner):
        if runner.engine.rank == 0:
            outputs.append(runner.model(torch.ones(4, device=engine.device)).detach().cpu())

    if engine.data_size < engine.world_size:  # a call needs the others' parts of the model
        with pytest.raises(pt.ConfigError, match="Do that on all of them"):
            train(engine, classify, mlp(), LOADER, callbacks=[on(step_end=sample)])
        return
    model = train(engine, classify, mlp(), LOADER, callbacks=[on(step_end=sample)]).model
    assert_same(model, plain_loop(mlp(), LOADER))
    torch.testing.assert_close(outputs[2:], [model(torch.ones(4))] * (engine.rank == 0))


@pytest.mark.engines("fsdp:2")
def test_one_rank_alone_may_not_enter_full_parameters(engine):
    def look(runner):
        if runner.engine.rank == 0:
            with runner.engine.full_parameters():
                copy.deepcopy(runner.model.state_dict())

    with pytest.raises(pt.ConfigError, match="Only some processes"):
        train(engine, classify, mlp(), LOADER, callbacks=[on(epoch_end=look)])


@also_in_full(each_family, "de", "fsdp:2", "ds-zero3:2")
@pytest.mark.parametrize("place", ["start", "start on one rank", "full_parameters", "batch", "validation"])
def test_the_first_forward_may_be_in_inference_mode(engine, place):
    if place == "start on one rank" and engine.data_size < engine.world_size:
        place = "start"

    @torch.inference_mode()
    def sample(runner):
        if place == "full_parameters":
            with runner.engine.full_parameters():
                runner.model(torch.ones(1, 4, device=engine.device))
        elif place == "start" or (place == "start on one rank" and runner.engine.rank == 0):
            runner.model(torch.ones(1, 4, device=engine.device))
        elif place == "validation":
            runner.evaluate_loader(LOADER)

    def handle(runner, batch):
        if place == "batch":
            with torch.inference_mode():
                runner.model(batch[0])
        return classify(runner, batch)

    model = train(engine, handle, mlp(), LOADER, callbacks=[on(experiment_start=sample)]).model
    assert_same(model, plain_loop(mlp(), LOADER))


@also_in_full(each_family, "de", "fsdp:2")
def test_a_model_can_be_evaluated_in_inference_mode_and_then_trained(engine):
    model, runner = mlp(), Scripted(classify, engine=engine)
    with torch.inference_mode():
        loss = runner.evaluate_loader(LOADER, model=model)["loss"]
        x, y = LOADER.dataset.tensors
        assert loss == pytest.approx(torch.nn.functional.cross_entropy(mlp()(x), y).item())
    assert_same(train(engine, classify, model, LOADER).model, plain_loop(mlp(), LOADER))

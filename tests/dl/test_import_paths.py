"""What a script or a saved file may hold on to: Catalyst's import paths, and the engine given to a runner."""

import pickle

import torch

import powertrain as pt
from powertrain import dl, metrics, utils


def test_a_pickle_may_name_the_public_paths():
    meter = metrics.AdditiveMetric()
    meter.update(3.0, 2)
    saved = pickle.dumps((meter, utils.set_global_seed), protocol=2).replace(b"dl.metrics", b"metrics")
    loaded, function = pickle.loads(saved.replace(b"dl.utils", b"utils"))
    assert b"powertrain.metrics\n" in saved
    assert (loaded.mean, function) == (3.0, utils.set_global_seed)


def test_the_scripts_own_engine_is_the_one_that_runs():
    engine, model = pt.get_engine("cpu"), torch.nn.Linear(2, 1)
    before = model.weight.detach().clone()

    class Manual(dl.Runner):
        def handle_batch(self, batch):
            assert self.engine is engine
            assert engine.is_main_process
            engine.backward(self.model(batch).sum())
            self.optimizer.step()

    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    Manual().train(model=model, optimizer=optimizer, loaders={"train": [torch.ones(1, 2)]}, engine=engine)
    torch.testing.assert_close(model.weight, before - 1)

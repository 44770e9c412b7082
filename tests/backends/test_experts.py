import pytest
import torch
import transformer_jobs as hf

import powertrain as pt


def check(engine, kind, **settings):
    job = hf.trained(kind, engine=engine, **settings)
    expected = hf.trained(kind, engine="cpu", **settings).model if settings else hf.plainly_trained(kind)
    torch.testing.assert_close(job.model.state_dict(), expected.state_dict(), atol=1e-5, rtol=0, check_device=False)


@pytest.mark.engines("tp:2", "pp:2")
@pytest.mark.parametrize("kind", ["mixtral", "qwen-moe"])
def test_a_mixture_with_its_auxiliary_loss_learns_what_a_plain_loop_does(engine, kind):
    check(engine, kind)


@pytest.mark.engines("pp:2")
def test_the_auxiliary_loss_reaches_all_stages_while_they_overlap(engine):
    check(engine, "mixtral", micro_batch_size=2)


@pytest.mark.full
@pytest.mark.engines("tp:4:tp=2x2", "tp:4:tp=2:shard=true")
def test_so_it_does_on_other_meshes(engine):
    check(engine, "mixtral", micro_batch_size=4)


@pytest.mark.engines("tp:2")
@pytest.mark.parametrize("kind", ["gemma", "deepseek"])
def test_a_models_own_plan_may_have_a_layer_or_a_style_that_is_not_served(engine, kind):
    check(engine, kind)


@pytest.mark.engines("tp:2")
@pytest.mark.parametrize("kind", ["mixtral", "qwen-moe", "deepseek"])
def test_a_rank_holds_half_of_the_experts_weights(engine, kind):
    class Counting(pt.Callback):
        def on_step_end(self, runner):
            shards = [
                one for one in runner.engine.local_shards() if one.name.startswith("model") and "experts." in one.name
            ]
            self.held = sum(shard.tensor.numel() for shard in shards)

    counting = Counting()
    job = hf.trained(kind, engine=engine, callbacks=[counting], max_steps=1)
    assert 2 * counting.held == sum(p.numel() for name, p in job.model.named_parameters() if "experts." in name) > 0


@pytest.mark.engines("cp:2")
def test_context_parallel_refuses_the_routers_loss(engine):
    with pytest.raises(pt.UnsupportedError, match="output_router_logits"):
        hf.trained("mixtral", engine=engine)

"""Tiny Hugging Face models, with batches and a plain loop for each."""

import torch
from torch.utils.data import DataLoader, StackDataset

import powertrain as pt

WORDS = 67
_ENCODER = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 3, "num_attention_heads": 4}


def build(kind, dropout=0.0, **changes):
    import transformers as hf

    torch.manual_seed(0)
    drops = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
    words = {"vocab_size": WORDS, "bos_token_id": 0, "eos_token_id": 0}
    if kind == "gpt2":
        drops = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
        shape = {"n_embd": 64, "n_layer": 4, "n_head": 4, "n_positions": 80, **changes}
        return hf.GPT2LMHeadModel(hf.GPT2Config(**shape, **words, **drops))
    if kind == "llama":
        return hf.LlamaForCausalLM(hf.LlamaConfig(num_key_value_heads=2, **_ENCODER, **words, **changes))
    if kind == "mixtral":
        routing = {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 0.5, **changes}
        return hf.MixtralForCausalLM(hf.MixtralConfig(num_key_value_heads=2, **_ENCODER, **words, **routing))
    if kind == "qwen-moe":
        sizes = {"num_experts": 4, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32}
        routing = {"num_experts_per_tok": 2, "output_router_logits": True, "router_aux_loss_coef": 0.5, **changes}
        return hf.Qwen2MoeForCausalLM(hf.Qwen2MoeConfig(num_key_value_heads=2, **_ENCODER, **words, **sizes, **routing))
    if kind == "gemma":
        return hf.Gemma3ForCausalLM(hf.Gemma3TextConfig(num_key_value_heads=2, head_dim=16, **_ENCODER, **words))
    if kind == "deepseek":
        routing = {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}
        ranks = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 16}
        sizes = {"num_key_value_heads": 4, "first_k_dense_replace": 1, "moe_intermediate_size": 32}
        return hf.DeepseekV3ForCausalLM(hf.DeepseekV3Config(**_ENCODER, **words, **routing, **ranks, **sizes))
    if kind == "bert":
        return hf.BertForMaskedLM(hf.BertConfig(**_ENCODER, **words, **drops))
    if kind == "albert":
        return hf.AlbertForMaskedLM(hf.AlbertConfig(embedding_size=16, **_ENCODER, **words, **drops))
    return hf.ViTForImageClassification(hf.ViTConfig(image_size=8, patch_size=4, num_labels=3, **_ENCODER, **drops))


def loader(kind, count=19):
    """Batches of 8, 8 and 3, with uneven padding."""
    generator = torch.Generator().manual_seed(0)
    if kind == "vit":
        images = torch.randn(count, 3, 8, 8, generator=generator)
        return DataLoader(StackDataset(pixel_values=images, labels=torch.arange(count) % 3), 8)
    ids = torch.randint(WORDS, (count, 7), generator=generator)
    mask = torch.arange(7) < torch.randint(3, 8, (count, 1), generator=generator)
    return DataLoader(StackDataset(input_ids=ids, attention_mask=mask.long(), labels=ids.masked_fill(~mask, -100)), 8)


def adamw(model):
    return torch.optim.AdamW(model.parameters(), 1e-3, eps=1e-3)


def plainly_trained(kind, model=None, epochs=2):
    model = (model or build(kind)).train()
    optimizer = adamw(model)
    for batch in [*loader(kind)] * epochs:
        optimizer.zero_grad()
        model(**batch).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    return model.eval()


class Job(pt.Runner):
    verbose, num_epochs, grad_clip_norm = False, 2, 1.0

    def __init__(self, kind, make=None, **settings):
        super().__init__(**settings)
        self.family, self.make = kind, make

    def get_loaders(self):
        return {"train": loader(self.family), "valid": loader(self.family, 5)}

    def get_model(self):
        return self.make() if self.make else build(self.family)

    def get_optimizer(self, model):
        return adamw(model)

    def handle_batch(self, batch):
        return self.model(**batch).loss

    def predict_batch(self, batch):
        return self.model(**batch).logits


def trained(*args, callbacks=None, **settings):
    job = Job(*args, **settings)
    job.train(callbacks=callbacks)
    return job

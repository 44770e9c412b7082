"""LoRA on a small BERT, which learns to tell positive reviews from negative ones. Needs peft and transformers.

Checkpoints hold only the trained weights, and peft opens the adapter in LOGDIR/pretrained.

python examples/by_feature/lora.py --engine=fsdp
"""

import argparse
import itertools

import peft
import torch
import transformers
from torch.utils.data import DataLoader

import powertrain as pt

THINGS = ["film", "book", "meal", "hotel", "concert", "game", "play", "album", "trip", "lecture"]
OPINIONS = [["awful", "boring", "terrible", "poor", "dull"], ["great", "lovely", "superb", "wonderful", "excellent"]]
FORMS = ["The {thing} was {opinion}.", "What a {opinion} {thing}!", "I found the {thing} really {opinion}."]


def reviews(things: list[str], tokenizer: transformers.PreTrainedTokenizerBase) -> list[dict]:
    return [
        {**tokenizer(form.format(thing=thing, opinion=opinion)), "labels": label}
        for label, opinions in enumerate(OPINIONS)
        for form, thing, opinion in itertools.product(FORMS, things, opinions)
    ]


class LoRA(pt.SupervisedRunner):
    num_epochs = 4
    logdir = "logs/lora"
    save_frozen = False

    def __init__(self, base: str) -> None:
        super().__init__()
        self.base, self.tokenizer = base, transformers.AutoTokenizer.from_pretrained(base)

    def get_loaders(self) -> dict[str, DataLoader]:
        options = {"batch_size": 16, "collate_fn": transformers.DataCollatorWithPadding(self.tokenizer)}
        train, valid = reviews(THINGS[:8], self.tokenizer), reviews(THINGS[8:], self.tokenizer)
        return {"train": DataLoader(train, shuffle=True, **options), "valid": DataLoader(valid, **options)}

    def get_model(self) -> torch.nn.Module:
        model = transformers.AutoModelForSequenceClassification.from_pretrained(self.base, num_labels=2)
        return peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS", r=4, target_modules=["query", "value"]))

    def get_optimizer(self, model: torch.nn.Module) -> torch.optim.Optimizer:
        return torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], 5e-3)

    def get_callbacks(self) -> list[pt.Callback]:
        return [pt.AccuracyCallback(), pt.SavePretrainedCallback(tokenizer=self.tokenizer)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="google/bert_uncased_L-2_H-128_A-2", help="a name on the hub, or a folder")
    runner = LoRA(pt.add_arguments(parser).parse_args().model)
    runner.run()

"""Fine-tune distilgpt2 on Python's own reference text, with time by module. Needs `transformers`."""

import sys
from pydoc_data.topics import topics

import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

from lightning_prof import PyTorchProfiler, record

MODEL, TOKENS = "distilbert/distilgpt2", 64


class FineTuning(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained(MODEL).train()
        self.tokenizer = AutoTokenizer.from_pretrained(MODEL)

    def tokenize(self, texts):
        with record("tokenize"):
            return self.tokenizer(texts, truncation=True, max_length=TOKENS, return_tensors="pt").input_ids

    def train_dataloader(self):
        return DataLoader([text for text in topics.values() if len(text) > 1000], 2, collate_fn=self.tokenize)

    def training_step(self, batch, index):
        return self.model(batch, labels=batch).loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=5e-5)


steps = int(sys.argv[1]) if sys.argv[1:] else 20
pl.Trainer(max_steps=steps, profiler=PyTorchProfiler(row_limit=12), enable_checkpointing=False).fit(FineTuning())

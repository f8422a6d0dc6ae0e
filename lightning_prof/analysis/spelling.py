"""Advice is written in Lightning's terms. This puts it into those of another host."""

from __future__ import annotations

import dataclasses
import functools
import re

from lightning_prof.analysis.job import Finding

_OF_ANY_OTHER = {
    r"Set Trainer\(benchmark=True\)": "Set torch.backends.cudnn.benchmark = True",
    r"Set Trainer\(detect_anomaly=False\), and remove": "Remove",
    r" With gradient clipping, Lightning then refuses an optimiser with fused=True\.": "",
    r"(\w+)\.training_step\b": r"the training step of \1",
    r"(\w+)\.validation_step\b": r"the validation step of \1",
}
_TERMS = {
    "transformers": {
        r'Trainer\(precision="bf16-mixed"\)|precision="bf16-mixed"': "bf16=True",
        r'Trainer\(precision="16-mixed"\)|precision="16-mixed"': "fp16=True",
        r'Trainer\(precision="32-true"\)': "bf16=False and fp16=False",
        r"Trainer\(accumulate_grad_batches=(\d+)\)": r"\1 times the gradient_accumulation_steps",
        r"forward_sync_buffers": "broadcast_buffers",  # TrainingArguments has only the old name
        r'(Trainer\(strategy="ddp"\), or )?DDPStrategy\((\w+=\w+)\)': r"ddp_\2",
        r"\b(num_workers|persistent_workers|pin_memory|prefetch_factor)\b": r"dataloader_\1",
        r" on the (train|validate|train and validate) DataLoaders?| on the DataLoader": "",
        r"\bbatch_size=(\d+ \(it is \d+\)) in the validate loader": r"per_device_eval_batch_size=\1",
        r"\bbatch_size=": "per_device_train_batch_size=",
        r"every_n_train_steps": "save_steps",
        r"log_every_n_steps": "logging_steps",
        r"val_check_interval": "eval_steps",
        r"Save once in (\d+) times": r'Set save_strategy="steps" and save_steps so as to save once in \1 times',
        r"check_val_every_n_epoch=(\d+) \(it is \w+\)": r'eval_strategy="steps" and eval_steps to \1 epochs',
        r"limit_val_batches=(\d+)": r"an eval_dataset of \1 batches",
        r"save_weights_only=True": "save_only_model=True",
        r"clip_grad_norm_": "max_grad_norm",
        r"In \S+, pad each batch": "Pad each batch",
        r"pad_sequence\(rows.*? with a tokenizer": (
            "tokenize without padding, and give the Trainer a collator that pads, such as DataCollatorWithPadding"
        ),
        r"sort the indices by length.*?\(batch_sampler=\.\.\.\)": (
            'set train_sampling_strategy="group_by_length", or before transformers 5 group_by_length=True'
        ),
        **_OF_ANY_OTHER,
    },
    "loop": {
        r'Set Trainer\(precision="bf16-mixed"\)': "Run forward under torch.autocast with dtype=torch.bfloat16",
        r'Set Trainer\(precision="16-mixed"\)': "Run forward under torch.autocast, with a GradScaler",
        r"Trainer\(accumulate_grad_batches=(\d+)\)": r"accumulate \1 batches under no_sync()",
        r'(Trainer\(strategy="ddp"\), or )?DDPStrategy\(': "DistributedDataParallel(",
        r"Set check_val_every_n_epoch=(\d+) \(it is \w+\)": r"Validate once in \1 times",
        r"(Set )?limit_val_batches=(\d+)": r"stop each validation after \2 batches",
        r"trainer\.save_checkpoint": "torch.save",
        r"set save_weights_only=True": "save only the weights",
        **_OF_ANY_OTHER,
    },
}
_CODE_OF_ANY_OTHER = {
    r"Trainer\(\.\.\., benchmark=(\w+)\)": r"torch.backends.cudnn.benchmark = \1",
    r"Trainer\(\.\.\., detect_anomaly=(\w+)\)": r"torch.autograd.set_detect_anomaly(\1)",
    r"^self\b": "model",
    r"at the end of __init__": "before training",
}
_CODE = {
    "transformers": {
        r"^DataLoader\(": "TrainingArguments(",
        r"\b(num_workers|persistent_workers|pin_memory|prefetch_factor)\b": r"dataloader_\1",
        r'Trainer\(\.\.\., precision="bf16-mixed"\)': "TrainingArguments(..., bf16=True)",
        r"torch\.optim\.AdamW\(.*": 'TrainingArguments(..., optim="adamw_torch_fused")',
        **_CODE_OF_ANY_OTHER,
    },
    "loop": {
        r'Trainer\(\.\.\., precision="bf16-mixed"\)': "with torch.autocast(device_type, torch.bfloat16):  # in forward",
        **_CODE_OF_ANY_OTHER,
    },
}


def _replaced(terms: dict[str, str], text: str) -> str:
    for pattern, replacement in terms.items():
        text = re.sub(pattern, replacement, text)
    return text


def respelled_code(line: str, host: str | None) -> str:
    """One of the lines that `tune` gives to paste."""
    return _replaced(_CODE.get(host or "", {}), line)


def respelled(finding: Finding, host: str | None) -> Finding:
    spell = functools.partial(_replaced, _TERMS.get(host or "", {}))

    def spell_sentences(text: str) -> str:
        spelled = spell(text)
        begins_with_a_name = "_" in spelled.partition(" ")[0]
        if spelled[:1] == text[:1] or begins_with_a_name:
            return spelled
        return spelled[0].upper() + spelled[1:]

    return dataclasses.replace(
        finding,
        culprit=spell(finding.culprit),
        evidence=spell_sentences(finding.evidence),
        advice=spell_sentences(finding.advice),
        advice_points=tuple(map(spell_sentences, finding.advice_points)),
    )

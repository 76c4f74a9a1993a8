"""A frozen pretrained encoder with trainable LoRA adapters and a classification head."""

import functools
import random

import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from torch import Tensor
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from message_lora.data import Samples

LORA_RANK, BATCH_SIZE, MAX_TOKEN_COUNT = 8, 8, 64


class Classifier:
    """The model and tokenizer of `model_name`, a Hugging Face repository or a local directory."""

    def __init__(self, model_name: str) -> None:
        # Layers that the checkpoint lacks must be initialized identically on every node.
        torch.manual_seed(0)
        self.tokenizer = AutoTokenizer.from_pretrained(model_name)
        encoder = AutoModelForSequenceClassification.from_pretrained(model_name, num_labels=2)
        config = LoraConfig(task_type="SEQ_CLS", r=LORA_RANK, lora_alpha=2 * LORA_RANK)
        self.model = get_peft_model(encoder, config)

    def get_weights(self) -> dict[str, Tensor]:
        """Return the adapters and the head. The frozen weights are never exchanged."""
        return dict(get_peft_model_state_dict(self.model, save_embedding_layers=False))

    def set_weights(self, weights: dict[str, Tensor]) -> None:
        set_peft_model_state_dict(self.model, weights)

    def tokenize_samples(self, samples: Samples) -> tuple[dict[str, Tensor], Tensor]:
        """Return the model's inputs and the labels of `samples`."""
        sentences, labels = zip(*samples, strict=True)
        inputs = self.tokenizer(
            sentences,
            padding=True,
            truncation=True,
            max_length=MAX_TOKEN_COUNT,
            return_tensors="pt",
        )
        return dict(inputs), torch.tensor(labels)

    def compute_logits(self, samples: Samples) -> tuple[Tensor, Tensor]:
        """Return the logits and the labels of `samples`."""
        inputs, labels = self.tokenize_samples(samples)
        return self.model(**inputs).logits, labels

    def train_epoch(self, samples: Samples, lr: float, seed: int) -> None:
        """Train for one epoch. `seed` determines the sample order and the dropout masks."""
        torch.manual_seed(seed)
        self.model.train()
        optimizer = torch.optim.AdamW(self.model.parameters(), lr=lr)
        shuffled = random.Random(seed).sample(samples, len(samples))
        for start in range(0, len(shuffled), BATCH_SIZE):
            logits, labels = self.compute_logits(shuffled[start : start + BATCH_SIZE])
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(logits, labels).backward()
            optimizer.step()

    @torch.no_grad()
    def compute_accuracy(self, samples: Samples) -> float:
        self.model.eval()
        logits, labels = self.compute_logits(samples)
        return (logits.argmax(dim=1) == labels).float().mean().item()


# A simulation worker serves many messages, and loads the pretrained weights once.
load_classifier = functools.cache(Classifier)

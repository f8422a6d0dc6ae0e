"""The Trainer of Hugging Face's transformers."""

"""Hugging Face checkpoints of transformers and timm. Only the modules in `pytorch/` import PyTorch."""

"""Megatron-LM's legacy (`torch`) checkpoints of GPT-2, without Megatron."""

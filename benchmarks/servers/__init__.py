"""Attention as vLLM calls it, through its own layers, back ends and metadata builders."""

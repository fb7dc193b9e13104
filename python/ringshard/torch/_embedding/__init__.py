"""Embedding modules whose rows are in served tables, and their optimizer."""

from .clipping import clip_grad_norm_
from .modules import Embedding, EmbeddingBag, EmbeddingBagCollection
from .optimizer import TableOptimizer

__all__ = ["Embedding", "EmbeddingBag", "EmbeddingBagCollection", "TableOptimizer", "clip_grad_norm_"]

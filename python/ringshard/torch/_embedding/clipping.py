"""Clipping by norm, over a model's parameters and its tables together."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..._errors import Invalid
from ..._served import Lookup, Part, Segment
from .base import served_modules
from .optimizer import by_segment, gather
from .ranks import Ranks


def _terms(lookup: Lookup) -> tuple[Tensor, Tensor, Tensor]:
    """For each id that gets a gradient: the id, its bag, and its share of that bag's gradient."""
    ids, count = lookup.ids, lookup.bags
    sizes = np.ones(count, int) if lookup.offsets is None else np.diff(lookup.offsets, append=len(ids))
    bags = np.repeat(np.arange(count), sizes)
    shares = np.ones(len(ids), np.float32) if lookup.weights is None else lookup.weights
    if lookup.padding is not None:
        kept = ids != lookup.padding
        ids, bags, shares = ids[kept], bags[kept], shares[kept]
    if lookup.is_mean:
        shares = (shares / np.bincount(bags)[bags]).astype(np.float32)
    return torch.from_numpy(ids), torch.from_numpy(bags), torch.from_numpy(shares)


def _summed_rows(segment: Segment, parts: list[Part]) -> Iterator[Tensor]:
    """For each table, the gradient of each row that has one."""
    by_table = defaultdict(list)
    for lookups, values in parts:
        widths = [segment.specs[lookup.table]["columns"] for lookup in lookups]
        for lookup, gradient in zip(
            lookups, torch.from_numpy(values).view(-1, sum(widths)).split(widths, 1), strict=True
        ):
            by_table[lookup.table].append((*_terms(lookup), gradient))
    for pieces in by_table.values():
        ids, bags, shares, gradients = zip(*pieces, strict=True)
        starts = np.cumsum([0, *map(len, gradients)])
        places = torch.cat([own + int(start) for own, start in zip(bags, starts, strict=False)])
        ordered, order = torch.cat(ids).sort()
        if len(order):
            counts = ordered.unique_consecutive(return_counts=True)[1]
            yield functional.embedding_bag(
                places[order],
                torch.cat(gradients),
                counts.cumsum(0) - counts,
                mode="sum",
                per_sample_weights=torch.cat(shares)[order],
            )


def clip_grad_norm_(
    model: torch.nn.Module, max_norm: float, norm_type: float = 2.0, error_if_nonfinite: bool = False
) -> Tensor:
    """As `torch.nn.utils.clip_grad_norm_`, over the model's parameters and its served modules together.

    Those need a `TableOptimizer`. Under DDP every rank calls this. It returns the norm before the clipping.
    """
    modules = [module for module in served_modules(model) if module._pending or not module._is_frozen]
    pendings = [module._pending for module in modules if module._pending]
    if len(pendings) < len(modules):
        raise Invalid("without a TableOptimizer a table has stepped already, and cannot be clipped")
    dense = [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
    with torch.no_grad():
        values = [gradient.coalesce().values() if gradient.is_sparse else gradient for gradient in dense]
        norms = [torch.linalg.vector_norm(one, norm_type).float().cpu() for one in values if one.numel()]
        for group in by_segment(modules):
            ranks = (group[0]._pending and group[0]._pending.ranks) or Ranks()
            parts = gather(group, ranks) or []
            own = [
                float(torch.linalg.vector_norm(one, norm_type))
                for one in _summed_rows(group[0]._segment, parts)
            ]
            # The first rank always has the gradients of all.
            norms += map(torch.tensor, ranks.exchange(own)[0])
        total = torch.linalg.vector_norm(torch.stack(norms), norm_type) if norms else torch.tensor(0.0)
        if error_if_nonfinite and not total.isfinite():
            raise RuntimeError(f"the total norm of the gradients is {total}, so they cannot be clipped")
        factor = (max_norm / (total + 1e-6)).clamp(max=1.0)
        for gradient in dense + [
            pending.proxy.grad for pending in pendings if pending.proxy.grad is not None
        ]:
            gradient.mul_(factor.to(gradient.device))
    return total

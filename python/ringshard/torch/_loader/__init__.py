"""The data loader. Each module uses only those before it.

| module | job |
|---|---|
| `randomness` | the three global random states, as bytes |
| `progress` | how far an epoch has got, and that as a `state_dict` |
| `messages` | what the trainer and its workers send each other |
| `collation` | stacking samples straight into the pool |
| `worker` | a worker's process: PyTorch's own loop, fed by us |
| `supervisor` | the trainer's side of the workers: starting, replacing and ending them |
| `iterators` | an epoch, in PyTorch's order |
| `loader` | what users make |
"""

from .loader import DataLoader, install

__all__ = ["DataLoader", "install"]

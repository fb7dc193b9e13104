"""A recommender whose embeddings are served tables. Workers share them, and never wait for each other."""

import os
from multiprocessing import Process

import torch
from ringshard import Optimizer, Table
from ringshard.torch import Embedding, EmbeddingBag

USERS, TAGS, WIDTH = 200, 50, 16


def loss(users: Embedding, items: EmbeddingBag) -> torch.Tensor:
    """An item is a bag of three tags, and a user likes the tags of the same parity."""
    user, tags = torch.randint(USERS, (256,)), torch.randint(TAGS, (256, 3))
    rating = (tags % 2 == user[:, None] % 2).float().mean(1)
    return torch.nn.functional.mse_loss((users(user) * items(tags)).sum(1), rating)


def work(seed: int, users: Table, tags: Table) -> None:
    torch.manual_seed(seed)
    torch.set_num_threads(1)
    modules = Embedding(users), EmbeddingBag(tags)
    for _ in range(300):
        # The backward pass pushes the gradients, and the shards take the optimizer's step.
        torch.autograd.backward(loss(*modules))
    users.flush()
    tags.flush()


def served(name: str, rows: int) -> Table:
    optimizer = Optimizer.adagrad(0.1)
    table = Table.create(
        f"{name}.{os.getpid()}", rows, WIDTH, optimizer=optimizer, init=("normal", 0, 0.1), seed=rows
    )
    table.serve()
    return table


def main() -> None:
    with served("users", USERS) as users, served("tags", TAGS) as tags:
        workers = [Process(target=work, args=(seed, users, tags)) for seed in range(2)]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()
        print(f"loss {loss(Embedding(users), EmbeddingBag(tags)).item():.4f}")


if __name__ == "__main__":
    main()

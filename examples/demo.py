"""Five sites train a small network on handwritten digits, with and without protection.

The protected run is `secagg.Site` and `secagg.Server` around an ordinary PyTorch loop. The data is
the UCI set of Alpaydin and Kaynak, as it ships with scikit-learn.
"""

import copy
import json
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import secagg

ROUNDS = 15
CONFIG = {"lr": 0.1}
SHARES = {"site1": 0.10, "site2": 0.15, "site3": 0.20, "site4": 0.25, "site5": 0.30}


def network():
    return nn.Sequential(nn.Linear(64, 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Linear(128, 10))


def split_digits():
    """Each site's rows, and a fifth of all rows for the test."""
    images, labels = load_digits(return_X_y=True)
    images, labels = torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels)
    test, rows = np.split(np.random.default_rng(0).permutation(len(labels)), [len(labels) // 5])
    ends = (np.cumsum(list(SHARES.values())) * len(rows)).astype(int)
    parts = dict(zip(SHARES, np.split(rows, ends[:-1]), strict=True))
    data = {name: TensorDataset(images[part], labels[part]) for name, part in parts.items()}
    return data, (images[test], labels[test])


def train(rows, state, config):
    """One epoch on one site's rows. Returns the trained model, and its weight in the mean."""
    model = network()
    model.load_state_dict(state)
    optimizer = torch.optim.SGD(model.parameters(), lr=config["lr"], momentum=0.9)
    for images, labels in DataLoader(rows, batch_size=32, shuffle=True, drop_last=True):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
    return model.state_dict(), len(rows)


def accuracy(state, images, labels):
    model = network().eval()
    model.load_state_dict(state)
    return (model(images).argmax(1) == labels).float().mean().item()


def set_up(folder):
    """Keys, terms and each site's file. Real sites make theirs with `secagg site` and `accept`."""
    keys = {name: secagg.Identity.generate(name) for name in SHARES}
    server_key = secagg.Identity.generate("server")
    roster = [key.public for key in keys.values()]
    terms = secagg.Terms(roster, server_key.public, min_nodes=5, handshake=True)
    for name, key in keys.items():
        key.save(folder / f"{name}.key")
        settings = {"identity": f"{name}.key", "state": name, "terms": terms.fingerprint}
        (folder / f"{name}.json").write_text(json.dumps(settings))
    return terms, server_key


def secure_rounds(state, data, folder, bits=16):
    """Yield the global model after each round, and the bytes that a site got and sent for it."""
    terms, server_key = set_up(folder)
    sizes = []

    def exchange(messages):
        # Between machines, this is where your own transport carries the bytes.
        for name, message in messages.items():
            site = secagg.Site(folder / f"{name}.json")
            reply = site.handle(message, partial(train, data[name]))
            sizes.append(len(message) + len(reply))
            yield name, reply

    # The sites get fresh keys, check each mean, and erase the keys when the block ends.
    with secagg.Server(terms, server_key, exchange, bits=bits) as server:
        for _ in range(ROUNDS):
            result = server.round(state, config=CONFIG)
            state = result.mean
            yield state, sum(sizes) / len(data)
            sizes.clear()


def plain_rounds(state, data):
    """The same, where the server sees every site's model."""
    total = sum(len(rows) for rows in data.values())
    for _ in range(ROUNDS):
        updates = [train(rows, state, CONFIG) for rows in data.values()]
        state = {
            name: (sum(update[name] * rows for update, rows in updates) / total).to(tensor.dtype)
            for name, tensor in state.items()
        }
        yield state, 2 * sum(tensor.nbytes for tensor in state.values())


def main():
    torch.set_num_threads(1)  # The network is too small to gain from more.
    data, test = split_digits()
    torch.manual_seed(0)
    first = network().state_dict()
    print(f"Training on {len(data)} sites for {ROUNDS} rounds, twice", flush=True)
    torch.manual_seed(1)
    plain = list(plain_rounds(copy.deepcopy(first), data))
    torch.manual_seed(1)
    with tempfile.TemporaryDirectory() as folder:
        secure = list(secure_rounds(first, data, Path(folder)))

    print(f"\n{'':<40}{'bits=16':>10}{'plain':>10}")
    sizes = [np.mean([size for _, size in run]) / 1000 for run in (secure, plain)]
    print(f"{'down and up, per site and round (kB)':<40}{sizes[0]:>10.1f}{sizes[1]:>10.1f}")
    for number in (1, 2, 5, 10, ROUNDS):
        ours, theirs = (accuracy(run[number - 1][0], *test) for run in (secure, plain))
        print(f"{f'test accuracy after round {number}':<40}{ours:>10.3f}{theirs:>10.3f}")
    if ours < max(theirs - 0.01, 0.95):
        raise SystemExit("The secure run learnt less than it should; please report this.")
    print("\nIn the secure run the server saw sums only: no site's weights, and no site's size.")


if __name__ == "__main__":
    main()

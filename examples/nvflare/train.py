"""A plain Client API script, on made-up data. It knows nothing of secure aggregation."""

import nvflare.client as flare
import torch
from model import Net

flare.init()
number = 1 + sum(flare.get_site_name().encode()) % 4
torch.manual_seed(number)
features = torch.randn(32 * number, 80)
labels = (features[:, :8].sum(dim=1) > 0).long()
net = Net()

while flare.is_running():
    net.load_state_dict(flare.receive().params)
    accuracy = (net.eval()(features).argmax(dim=1) == labels).float().mean().item()
    optimizer = torch.optim.SGD(net.train().parameters(), lr=0.1)
    for rows in torch.randperm(len(labels)).split(16):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(net(features[rows]), labels[rows]).backward()
        optimizer.step()
    meta = {"NUM_STEPS_CURRENT_ROUND": len(labels)}
    flare.send(flare.FLModel(params=net.state_dict(), metrics={"accuracy": accuracy}, meta=meta))

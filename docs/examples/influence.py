"""Influence scores find the wrong labels that were planted among digits.

python docs/examples/influence.py
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchlopt import kfac, tasks

torch.manual_seed(0)
images, labels = tasks.load_digits().train
x, y, planted = images.flatten(1)[:600], labels[:600].clone(), torch.randperm(600)[:30]
y[planted] = (y[planted] + torch.randint(1, 10, planted.shape)) % 10

model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
optimizer = torch.optim.AdamW(model.parameters(), 0.01)
for _ in range(60):
    optimizer.zero_grad()
    F.cross_entropy(model(x), y).backward()
    optimizer.step()

batches = list(zip(x.split(128), y.split(128), strict=True))
curvature = kfac.fit_curvature(
    model, batches, estimation_mode="ggn_exact", layer_tag_to_block_cls={"dense": kfac.EKFAC}
)
names, params = zip(*model.named_parameters(), strict=True)


def self_influence(image: Tensor, label: Tensor) -> Tensor:
    """How much the loss of an example depends on having been trained on it."""
    gradient = dict(zip(names, torch.autograd.grad(F.cross_entropy(model(image), label), params), strict=True))
    step = curvature.multiply(gradient, damping=1e-3, power=-1)
    return torch.stack([(gradient[name] * step[name]).sum() for name in names]).sum()


suspects = torch.stack(list(map(self_influence, x, y))).topk(len(planted)).indices
found = int(torch.isin(suspects, planted).sum())
print(f"Of the {len(suspects)} most influential examples among {len(x)}, {found} have a planted label.")

"""A Laplace approximation makes an overfitted classifier of digits honest about its doubts.

python docs/examples/laplace.py        writes laplace.png
"""

import functools

import matplotlib.pyplot as plt
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchlopt import kfac, tasks

torch.manual_seed(0)
images, labels = tasks.load_digits().train
images = images.flatten(1) + 0.3 * images.std() * torch.randn(len(images), 64)
(x, x_valid, x_test), (y, y_valid, y_test) = (each.tensor_split([150, 450]) for each in (images, labels))

model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
optimizer = torch.optim.Adam(model.parameters(), 0.03)
for _ in range(300):
    optimizer.zero_grad()
    F.cross_entropy(model(x), y).backward()
    optimizer.step()

# The posterior's precision is the curvature of the summed loss, plus the prior's precision.
curvature = kfac.fit_curvature(model, [(x, y)], estimation_mode="ggn_exact", reduction="sum")
weights = {name: param.detach() for name, param in model.named_parameters()}


def predict(inputs: Tensor, prior_precision: float) -> Tensor:
    """The mean prediction of the linearised model, over draws from the posterior."""
    generator, draws = torch.Generator().manual_seed(0), []
    logits_of = functools.partial(torch.func.functional_call, model, args=inputs)
    for _ in range(100):
        offset = curvature.sample(generator, damping=prior_precision)
        logits, change, *_ = torch.func.jvp(logits_of, (weights,), (offset,))
        draws.append((logits + change).softmax(1))
    return torch.stack(draws).mean(0)


def calibration(probabilities: Tensor, targets: Tensor) -> tuple[float, Tensor, Tensor]:
    """In 8 bins by confidence: the mean gap, the confidence and the accuracy."""
    confidence, guess = probabilities.max(1)
    bins = confidence.argsort().tensor_split(8)
    claimed, achieved = (
        torch.stack([each[rows].float().mean() for rows in bins]) for each in (confidence, guess == targets)
    )
    return float((claimed - achieved).abs().mean()), claimed, achieved


prior_precision = min(
    (10.0, 20.0, 50.0, 100.0, 200.0), key=lambda each: calibration(predict(x_valid, each), y_valid)[0]
)
predictions = {"Trained weights": model(x_test).softmax(1).detach(), "Laplace": predict(x_test, prior_precision)}

figure, axes = plt.subplots(figsize=(4.5, 4), layout="constrained")
axes.plot([0.4, 1], [0.4, 1], ":", color="grey", label="Calibrated")
errors = {}
for name, probabilities in predictions.items():
    errors[name], claimed, achieved = calibration(probabilities, y_test)
    axes.plot(claimed, achieved, "o-", label=name)
    print(f"{name}: calibration error {errors[name]:.3f}")
axes.set(xlabel="Confidence", ylabel="Accuracy on unseen digits")
axes.legend()
figure.savefig("laplace.png")

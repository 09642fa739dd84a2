"""Does the work of `jax_work` in PyTorch, as a careful user would: channels-last, with no needless gradients."""

import copy
from typing import Any

import jax
import numpy as np
import torch

from benchmarks import equivalents
from benchmarks.jax_work import EPS, Work

functional = torch.nn.functional


class Contender:
    """Runs a PyTorch equivalent on one batch, eagerly or under `torch.compile`."""

    def __init__(self, equivalent: Any, images: np.ndarray, labels: np.ndarray, *, compiled: bool, dtype: str) -> None:
        self.device = "cuda" if jax.default_backend() == "gpu" else "cpu"
        self.network = copy.deepcopy(equivalent).to(self.device, memory_format=torch.channels_last)
        self.clean = equivalents.to_torch(images).to(self.device, memory_format=torch.channels_last)
        self.labels = torch.tensor(labels, dtype=torch.long, device=self.device)
        self._call, self._half = torch.compile(self.network) if compiled else self.network, dtype == "bfloat16"

    def attack(self, steps: int) -> Work:
        """Returns a call that runs `steps` iterations of Linf PGD, and blocks until they are done."""
        return lambda: self._perturb(steps).cpu()

    def pgd_step(self, steps: int) -> Work:
        """Returns a call that takes one training step: an attack of `steps` iterations, then an AdamW update."""
        optimizer = torch.optim.AdamW(self.network.parameters(), 1e-5, weight_decay=0.05, fused=True)

        def work() -> object:
            perturbed = self._perturb(steps)
            self.network.train().requires_grad_(True)
            optimizer.zero_grad()
            loss = self._loss(perturbed)
            loss.backward()
            optimizer.step()
            return loss.item()

        return work

    def _loss(self, images: Any) -> Any:
        with torch.autocast(self.device, torch.bfloat16, enabled=self._half):
            return functional.cross_entropy(self._call(images).float(), self.labels)

    def _perturb(self, steps: int) -> Any:
        self.network.eval().requires_grad_(False)
        point = (self.clean + torch.empty_like(self.clean).uniform_(-EPS, EPS)).clamp(0, 1)
        for _ in range(steps):
            (gradient,) = torch.autograd.grad(self._loss(point.requires_grad_()), point)
            point = (point.detach() + EPS / 10 * gradient.sign()).clamp(self.clean - EPS, self.clean + EPS).clamp(0, 1)
        return point

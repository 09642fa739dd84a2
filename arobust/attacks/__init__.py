"""Threat models and attacks. They see a classifier only as a function from pixels to logits."""

from arobust.attacks.api import pgd

__all__ = ["pgd"]

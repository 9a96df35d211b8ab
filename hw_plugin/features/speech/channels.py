"""Mixes any number of channels into one, without letting them cancel each other."""

from collections.abc import Iterable, Iterator

import numpy as np


def mixed(blocks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """Yields each block of [samples, channels] in mono, with opposed channels inverted."""
    signs = None
    for block in blocks:
        signs = np.ones(block.shape[1], np.float32) if signs is None else signs
        # Differences between samples weigh speech above an offset or a hum that all channels share.
        changes = np.diff(block.astype(np.float64), axis=0)
        products = np.einsum("si,sj->ij", changes, changes)
        # Unrelated channels keep all their power in a sum. Signs change only when half is lost,
        # since each change is a click.
        if signs @ products @ signs < products.trace() / 2:
            loudest = products.diagonal().argmax()
            signs = np.copysign(signs, products[loudest] * signs[loudest]).astype(np.float32)
        yield np.einsum("si,i->s", block, signs / np.float32(len(signs) ** 0.5))

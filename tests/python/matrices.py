"""Inputs for the tests of ``lowrank``, and a float64 NumPy reference of its algorithm."""

import functools

import numpy as np

import reference
from ranks import normal, squared_error


def error(got, exact):
    """Returns the relative error in the Frobenius norm."""
    return np.sqrt(squared_error(got, exact))


def of_rank(rank, shape=(1024, 1920), seed=0):
    """Returns a random matrix of the given matrix rank."""
    return normal((shape[0], rank), seed) @ normal((rank, shape[1]), seed + 1)


@functools.cache
def harmonic():
    """Returns a 256 x 480 matrix with singular values 1, 1/2, ..., 1/256."""
    left, right = (np.linalg.qr(normal((n, 256), n, np.float64))[0] for n in (256, 480))
    return (left / np.arange(1, 257) @ right.T).astype(np.float32)


def factors_in(data, shape, rank):
    """Returns the fp32 factors P and Q that an encoded tensor holds."""
    values = np.frombuffer(reference.split(bytes(data))[1], np.float32)
    p, q = np.split(values, [shape[0] * rank])
    return p.reshape(shape[0], rank), q.reshape(shape[1], rank)


def power_step(a, q):
    """Runs one power iteration, and returns the projection of ``a`` and the next ``q``."""
    p = np.linalg.qr(a.astype(np.float64) @ np.linalg.qr(q)[0])[0]
    return p @ p.T @ a, a.T @ p

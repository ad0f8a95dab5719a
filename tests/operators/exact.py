"""Oracles for what float64 decompositions cannot judge: widely scaled input, and distances near zero."""

import mpmath
import numpy as np
import scipy.linalg
import torch

DIGITS = 120


def _lifted(t):
    return mpmath.matrix(t.double().tolist())


def _lowered(m):
    return torch.tensor(m.tolist(), dtype=torch.float64)


def _power(a, power):
    """Of a semi-definite matrix. Eigenvalues at the level of DIGITS count as zero."""
    values, vectors = mpmath.eigsy((a + a.T) / 2)
    floor = max(values) * mpmath.mpf(10) ** (20 - DIGITS)
    return vectors * mpmath.diag([value**power if value > floor else 0 for value in values]) * vectors.T


def _trace(a):
    return sum(a[i, i] for i in range(a.rows))


def _distance(a, b):
    root = _power(a, 0.5)
    return float(max(_trace(a + b) - 2 * _trace(_power(root * b * root, 0.5)), 0))


@mpmath.workdps(DIGITS)
def power(a, exponent):
    return _lowered(_power(_lifted(a), exponent))


@mpmath.workdps(DIGITS)
def covariance_distance(a, b):
    return _distance(_lifted(a), _lifted(b))


def _map(a, b):
    root, inverse = _power(a, 0.5), _power(a, -0.5)
    return inverse * _power(root * b * root, 0.5) * inverse


def _midpoint(a, b):
    cross = a * _map(a, b)
    return (a + b + cross + cross.T) / 4


@mpmath.workdps(DIGITS)
def covariance_gradient(a, b):
    """For a definite A: the identity less the transport map."""
    return _lowered(mpmath.eye(len(a)) - _map(_lifted(a), _lifted(b)))


@mpmath.workdps(DIGITS)
def geometry(name, a, b, da, db):
    """The "map" or the "midpoint" from a definite A to B, and its derivative along (dA, dB)."""
    function, step = {"map": _map, "midpoint": _midpoint}[name], mpmath.mpf(10) ** -30
    a, b, da, db = map(_lifted, (a, b, da, db))
    value = function(a, b)
    return _lowered(value), _lowered((function(a + step * da, b + step * db) - value) / step)


@mpmath.workdps(DIGITS)
def rows_distance(x, y):
    """Between the unbiased covariances."""

    def covariance(rows):
        rows = _lifted(rows)
        centred = rows - mpmath.ones(rows.rows) * rows / rows.rows
        return centred.T * centred / (rows.rows - 1)

    return _distance(covariance(x), covariance(y))


def rows_gradients(x, y):
    """Of that distance, for X and for Y, then of its two trace terms. It is quick at any size.

    Pivoted QR grades the factors, and LAPACK's Jacobi SVD keeps the digits of a graded matrix.
    """
    x, y = ((t.double() - t.double().mean(0)).numpy() / np.sqrt(len(t) - 1) for t in (x, y))

    def factored(rows):
        q, r, order = scipy.linalg.qr(rows, mode="economic", pivoting=True)
        rank = min(len(rows) - 1, rows.shape[1])
        return q[:, :rank], r[:rank, np.argsort(order)]

    (qx, rx), (qy, ry) = factored(x), factored(y)
    is_tall = len(rx) >= len(ry)
    _, u, v, _, _, failed = scipy.linalg.lapack.dgejsv(
        rx @ ry.T if is_tall else ry @ rx.T, joba=2, jobr=0, jobp=0
    )
    assert not failed
    p = u @ v.T if is_tall else v @ u.T
    halves = (x - qx @ p @ ry, y - qy @ p.T @ rx, x, y)
    return [torch.from_numpy(2 * half / np.sqrt(len(half) - 1)) for half in halves]

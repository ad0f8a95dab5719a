"""Algebra in a thread's registers. A vector is a list of numbers, and a matrix is a list of rows.

Each number is a Triton tensor with one element for each thread. No thread's result depends on another's.
"""

import triton
import triton.language as tl


@triton.jit
def load(stack: tl.tensor, entry: tl.tensor, inside: tl.tensor, D: tl.constexpr) -> tl.tuple:
    first, flat = stack + entry.to(tl.int64) * (D * D), [tl.full(entry.shape, 0, tl.float64)] * (D * D)
    # A loop, not nine loads: Triton takes time for each one in proportion to the size of the whole kernel.
    for k in range(D * D):
        flat = flat[1:] + [tl.load(first + k, inside, 0.0).to(tl.float64)]  # noqa: RUF005
    a = []
    for i in tl.static_range(D):
        a += [flat[i * D : (i + 1) * D]]
    return a


@triton.jit
def store(stack: tl.tensor, entry: tl.tensor, inside: tl.tensor, a: tl.tuple) -> None:
    first, flat = stack + entry.to(tl.int64) * (len(a) * len(a)), []
    for i in tl.static_range(len(a)):
        flat += a[i]
    for k in range(len(flat)):
        tl.store(first + k, flat[0], inside)
        flat = flat[1:] + flat[:1]


@triton.jit
def in_any_thread(flag: tl.tensor) -> tl.tensor:
    return tl.max(flag.to(tl.int32)) != 0


@triton.jit
def dot(x: tl.tuple, y: tl.tuple) -> tl.tensor:
    total = x[0] * y[0]
    for k in tl.static_range(1, len(x)):
        total += x[k] * y[k]
    return total


@triton.jit
def largest(x: tl.tuple) -> tl.tensor:
    found = x[0]
    for k in tl.static_range(1, len(x)):
        found = tl.maximum(found, x[k])
    return found


@triton.jit
def diagonal(a: tl.tuple) -> tl.tuple:
    x = []
    for i in tl.static_range(len(a)):
        x += [a[i][i]]
    return x


@triton.jit
def identity(like: tl.tuple) -> tl.tuple:
    a = []
    for i in tl.static_range(len(like)):
        row = []
        for j in tl.static_range(len(like)):
            row += [tl.full(like[0][0].shape, 1 if i == j else 0, tl.float64)]
        a += [row]
    return a


@triton.jit
def transposed(a: tl.tuple) -> tl.tuple:
    columns = []
    for j in tl.static_range(len(a)):
        columns += [[row[j] for row in a]]
    return columns


@triton.jit
def mirrored(a: tl.tuple) -> tl.tuple:
    """Symmetric, from the lower half. The compiler then drops the work for the upper one."""
    out = []
    for i in tl.static_range(len(a)):
        row = []
        for j in tl.static_range(len(a)):
            row += [a[i][j] if j <= i else a[j][i]]
        out += [row]
    return out


@triton.jit
def scaled(a: tl.tuple, weight: tl.tensor) -> tl.tuple:
    return [[entry * weight for entry in row] for row in a]


@triton.jit
def rows_scaled(a: tl.tuple, weights: tl.tuple) -> tl.tuple:
    out = []
    for i in tl.static_range(len(a)):
        out += [[entry * weights[i] for entry in a[i]]]
    return out


@triton.jit
def columns_scaled(a: tl.tuple, weights: tl.tuple) -> tl.tuple:
    return transposed(rows_scaled(transposed(a), weights))


@triton.jit
def lengths(a: tl.tuple) -> tl.tuple:
    return [tl.sqrt(dot(row, row)) for row in a]


@triton.jit
def reciprocals(x: tl.tuple) -> tl.tuple:
    """Zero for zero."""
    return [tl.where(entry > 0, 1.0 / entry, 0.0) for entry in x]


@triton.jit
def added(a: tl.tuple, b: tl.tuple, weight: tl.tensor) -> tl.tuple:
    """A + weight B."""
    out = []
    for i in tl.static_range(len(a)):
        row = []
        for j in tl.static_range(len(a[0])):
            row += [a[i][j] + weight * b[i][j]]
        out += [row]
    return out


@triton.jit
def chosen(takes_first: tl.tensor, a: tl.tuple, b: tl.tuple) -> tl.tuple:
    """Either matrix. They need not be square."""
    out = []
    for i in tl.static_range(len(a)):
        row = []
        for j in tl.static_range(len(a[0])):
            row += [tl.where(takes_first, a[i][j], b[i][j])]
        out += [row]
    return out


@triton.jit
def symmetric_part(a: tl.tuple) -> tl.tuple:
    return mirrored(scaled(added(a, transposed(a), 1), 0.5))


@triton.jit
def cross(a: tl.tuple, b: tl.tuple) -> tl.tuple:
    """A B^T."""
    return [[dot(x, y) for y in b] for x in a]


@triton.jit
def product(a: tl.tuple, b: tl.tuple) -> tl.tuple:
    return cross(a, transposed(b))


@triton.jit
def weighed(rows: tl.tuple, weights: tl.tuple) -> tl.tuple:
    """The sum of weights[k] rows[k]^T rows[k]."""
    return mirrored(product(transposed(rows), rows_scaled(rows, weights)))


@triton.jit
def squared_norm(a: tl.tuple) -> tl.tensor:
    total = dot(a[0], a[0])
    for i in tl.static_range(1, len(a)):
        total += dot(a[i], a[i])
    return total

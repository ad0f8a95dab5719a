// The polar factor of an X that is orthonormal in all but a few directions, for O(k^2) operations a direction.
// I - X^T X is zero in the others, so its range V holds those few. Only X V is still to be turned.
#pragma once
#include "noise.h"
#include "product.h"

namespace bures {

// X is p x k, and `count` whole vectors of directions are sought. orthonormalise(A, rows, out) and turn(A, rows, out)
// write the polar factor of A: the first to the last digits, and the second as far as X's is wanted.
template <class Orthonormalise, class Turn>
void turn_faint_directions(const Team& team, Matrix<double> x, Index p, Index k, Index count,
                           Orthonormalise orthonormalise, Turn turn) {
  constexpr double kLift = 1e-9;  // keeps the spare directions independent where I - X^T X is exactly zero
  Scratch scratch(team);
  const Matrix<double> v = Noise().matrix(team, scratch, k, count), z = scratch.matrix<double>(k, count);
  const Matrix<double> y = scratch.matrix<double>(p, count), turned = scratch.matrix<double>(p, count);
  const Matrix<double> along = scratch.matrix<double>(count, count), rows = scratch.matrix<double>(count, k);
  auto times = [&](Left<double> a, Matrix<double> b, Index depth, Matrix<double> out, Blend<double> blend = {}) {
    product(team, a, b.block(0, 0, depth, b.columns), out, blend);
    team.barrier();
  };
  // One pass leaves X's rounding in V, where it would outweigh the faintest directions.
  for (int pass = 0; pass < 2; pass++) {
    times(plain(x), v, k, y);
    times(transposed(x), y, p, z, {-1, 1 + kLift, v.data});
    orthonormalise(z, k, v);
  }
  times(plain(x), v, k, y);
  turn(y, p, turned);
  // A direction that is only rounding may have turned towards the rest of X, which would lengthen that.
  times(transposed(x), turned, p, z);
  times(transposed(v), z, k, along);
  times(plain(v), along, count, z, {-1, 1, z.data});
  times(plain(x), z, k, turned, {-1, 1, turned.data});
  times(plain(x), v, k, turned, {-1, 1, turned.data});
  transpose(team, v, rows);
  times(plain(turned), rows, count, x, {1, 1, x.data});
}

}  // namespace bures

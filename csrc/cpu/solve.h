// R W = B for a pivoted factor: back substitution, a register tile of rows at a time. Members take columns.
#pragma once
#include "cholesky.h"

namespace bures {

inline void solve(const Team& team, Factor factor, const Source& b, Index width, double* out) {
  const Index d = factor.d, rank = factor.rank();
  Scratch scratch(team);
  const Matrix<double> u = scratch.matrix<double>(rank, rank);
  for (Index i = team.rank; i < u.rows; i += team.size) {
    for (Index j = i + 1; j < rank; j++) u[i][j] = factor.r[i * d + factor.pivots[j]];
    u[i][i] = i < rank ? 1 / factor.r[i * d + factor.pivots[i]] : 0;
  }
  fill(team, {out, true, false, d, width}, 0);
  team.barrier();
  team.guarded([&] {
    const Team alone = team.alone();
    Scratch own(alone);
    const Range mine = team.share(width, kPad<double>);
    constexpr Index strip = 96;
    const Matrix<double> buffer = own.matrix<double>(rank, std::min(strip, mine.size()));
    for (Index left = mine.begin; left < mine.end && !team.interrupted(); left += strip) {
      const Index count = std::min(strip, mine.end - left);
      const Matrix<double> w = buffer.block(0, 0, buffer.rows, round_up(count, kPad<double>));
      pack_stored(b, {0, rank}, {left, left + count}, w);
      for (Index top = w.rows - kPad<double>; top >= 0; top -= kPad<double>) {
        const Index below = std::min(top + kPad<double>, rank);
        if (below < rank)
          product(alone, plain(u).at(top, below), w.block(below, 0, rank - below, w.columns),
                  w.block(top, 0, kPad<double>, w.columns), {-1, 1, w[top]});
        for (Index i = below - 1; i >= top; i--)
          for (Index j = 0; j < w.columns; j += kWide) {
            Wide v = load(w[i] + j);
            for (Index known = below - 1; known > i; known--) v -= u[i][known] * load(w[known] + j);
            store(w[i] + j, v * u[i][i]);
          }
      }
      for (Index i = 0; i < rank; i++) std::copy_n(w[i], count, out + factor.pivots[i] * width + left);
    }
  });
}

// P R for the other side's R, or P^T R for side 1, in the rows up to this side's rank.
inline Matrix<double> align(const Team& team, Scratch& scratch, const Tensor& p, int side, Factor own, Factor other) {
  const Index rows = std::max<Index>(own.rank(), 1), depth = std::max<Index>(other.rank(), 1);
  const Source turn{{p.data, true, side == 1, side ? depth : rows, side ? rows : depth}, p.columns};
  return multiply<double>(team, scratch, turn, Source{other.rows(depth)});
}

}  // namespace bures

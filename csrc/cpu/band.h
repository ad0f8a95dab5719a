// The reduction of a large matrix, to a band, by kBand reflections at a time. All its long work is products.
#pragma once
#include "strips.h"
#include "tridiagonal.h"

namespace bures {

// The rows of A from `top` on, which `v` holds, become part of the band. They leave their reflectors in `v`.
inline void reflect_panel(const Team& team, const Reduced& t, Index top, Matrix<double> v) {
  const Index k = t.k, next = top + kBand, size = v.columns;
  for (Index i = 0; i < kBand; i++) {
    const Index row = top + i, head = next + i, rest = std::max<Index>(k - head - 1, 0);
    const Reflection reflection(head < k ? v[i][head] : 0, rest ? dot(v[i] + head + 1, v[i] + head + 1, rest) : 0);
    for (Index offset = 0; team.leads() && row < k && offset <= kBand; offset++)
      t.at(row, offset) = offset == kBand ? reflection.image : row + offset < k ? v[i][row + offset] : 0;
    for (Index j = top; j < size; j += kWide) store(v[i] + j, reflection.entries(load(v[i] + j), j, head));
    if (i % team.size == team.rank && head < k) std::copy(v[i] + top, v[i] + k, t.reflectors[row] + top);
    for (Index other = i + 1; other < kBand && head < k; other++) {
      const double along = dot(v[i] + next, v[other] + next, size - next);
      for (Index j = next; j < size; j += kWide) store(v[other] + j, load(v[other] + j) - along * load(v[i] + j));
    }
  }
}

// Each member repeats the work on a panel, which would need a barrier for each reflection if it were shared.
inline void reduce_to_band(const Team& team, Matrix<double> a, const Reduced& t) {
  [[maybe_unused]] const FlushSubnormals flush;
  Scratch scratch(team);
  Strips<double, kBand> strips(team, scratch, a, t.k, Half::kUpper);
  const Index size = strips.size;
  const Matrix<double> v = scratch.matrix<double>(team.size * kBand, size).block(team.rank * kBand, 0, kBand, size);
  double* const post = scratch.array<double>(size * kBand);
  for (Index top = 0; top < t.k; top += kBand) {
    if (top % (8 * kBand) == 0 && team.all_interrupted()) return;
    if (top > 0) strips.cross(top, top);
    const Matrix<double> columns = strips.part(top, top), posted{post, size - top, kBand, kBand};
    for (Index i = 0; strips.owns(top) && i < posted.rows; i++)
      std::memcpy(posted[i], columns[i], kBand * sizeof(double));
    top > 0 ? strips.form_term(top, top, false) : team.barrier();
    const Matrix<double> panel = v.block(0, top, kBand, size - top);
    strips.bring_up_to_date(top, posted, strips.next_block(top));
    transpose(team.alone(), strips.next_block(top), panel);
    reflect_panel(team, t, top, v);
    transpose(team.alone(), panel, strips.next_block(top));
  }
}

// `a` is read in the blocks on and above its diagonal, and destroyed. Its entries are at most about 1.
inline void reduce(const Team& team, Matrix<double> a, const Reduced& t) {
  t.width == 1 ? reduce_to_tridiagonal(team, a, t) : reduce_to_band(team, a, t);
}

}  // namespace bures

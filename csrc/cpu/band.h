// The reduction of a large matrix, to a band, by a panel of reflections at a time. All its long work is products.
#pragma once
#include "strips.h"
#include "tridiagonal.h"

namespace bures {

// The rows of A from `top` on, which `v` holds, become part of the band. They leave their reflectors in `v`.
template <class T>
void reflect_panel(const Team& team, const Reduced& t, Index top, Matrix<T> v) {
  const Index k = t.k, b = v.rows, next = top + b, size = v.columns;
  for (Index i = 0; i < b; i++) {
    const Index row = top + i, head = next + i, rest = std::max<Index>(k - head - 1, 0);
    const Reflection reflection(head < k ? v[i][head] : 0, rest ? dot(v[i] + head + 1, v[i] + head + 1, rest) : 0);
    for (Index offset = 0; team.leads() && row < k && offset <= b; offset++)
      t.at(row, offset) = offset == b ? reflection.image : row + offset < k ? v[i][row + offset] : 0;
    for (Index j = top; j < size; j += kWide) store_wide(v[i] + j, reflection.entries(load_wide(v[i] + j), j, head));
    if (t.reflectors.data && i % team.size == team.rank && head < k)
      std::copy(v[i] + top, v[i] + k, t.reflectors[row] + top);
    for (Index other = i + 1; other < b && head < k; other++) {
      const T *reflector = v[i], along = dot(reflector + next, v[other] + next, size - next);
      T* reflected = v[other];
      for (Index j = next; j < size; j += kLanes<T>)
        store(reflected + j, load(reflected + j) - along * load(reflector + j));
    }
  }
}

// Each member repeats the work on a panel, which would need a barrier for each reflection if it were shared.
// `a` is read as Strips reads it.
template <class T, Index b>
void reduce_to_band(const Team& team, const Source& a, const Reduced& t) {
  [[maybe_unused]] const FlushSubnormals flush;
  Scratch scratch(team);
  Strips<T, b> strips(team, scratch, a, t.k);
  const Index size = strips.size;
  const Matrix<T> v = scratch.matrix_each<T>(b, size);
  T* const post = scratch.array<T>(size * b);
  for (Index top = 0; top < t.k; top += b) {
    if (top % (8 * b) == 0 && team.all_interrupted()) return;
    if (top > 0) strips.cross(top, top);
    const Matrix<T> columns = strips.part(top, top), posted{post, size - top, b, b};
    for (Index i = 0; strips.owns(top) && i < posted.rows; i++) std::memcpy(posted[i], columns[i], b * sizeof(T));
    top > 0 ? strips.form_term(top, top, false) : team.barrier();
    const Matrix<T> panel = v.block(0, top, b, size - top);
    strips.bring_up_to_date(top, posted, strips.next_block(top));
    transpose(team.alone(), strips.next_block(top), panel);
    reflect_panel(team, t, top, v);
    transpose(team.alone(), panel, strips.next_block(top));
  }
}

// `a` is read in the blocks on and above its diagonal, and destroyed. Its entries are at most about 1.
inline void reduce(const Team& team, Matrix<double> a, const Reduced& t) {
  t.width == 1 ? reduce_to_tridiagonal(team, a, t) : reduce_to_band<double, kBand>(team, source_of(a).flipped(), t);
}

// The same for a whole symmetric `a`, which is left as it is.
inline void reduce(const Team& team, const Source& a, const Reduced& t) {
  if (t.width > 1) return reduce_to_band<double, kBand>(team, a, t);
  Scratch scratch(team);
  const Matrix<double> copy = scratch.matrix<double>(t.k, t.k);
  pack(team, a, t.k, t.k, copy);
  reduce_to_tridiagonal(team, copy, t);
}

}  // namespace bures

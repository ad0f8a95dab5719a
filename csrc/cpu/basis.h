// The change of basis by the Q of a reduction.
#pragma once
#include "band.h"

namespace bures {

enum class Basis { kOriginal, kReduced };

// Some columns of the reflectors from `top` on, into the same columns of `v`.
template <class T>
void load_reflectors(const Reduced& t, Index top, Range columns, Matrix<T> v) {
  for (Index i = top; i < top + v.rows; i++)
    for (Index j = columns.begin; j < columns.end; j += kWide) {
      const bool is_stored = i + t.width < t.k && j >= i / kPad<double> * kPad<double> && j < t.k;
      const Wide entries = !is_stored         ? Wide{}
                           : j + kWide <= t.k ? load(t.reflectors[i] + j)
                                              : load_wide(t.reflectors[i] + j, t.k - j);
      store_wide(v[i - top] + j, entries);
    }
}

// X becomes Q X, or Q^T X on the way `to` the reduced basis, on one thread.
template <class T>
void reflect_columns(const Team& alone, const Reduced& t, Matrix<T> whole, Basis to) {
  [[maybe_unused]] const FlushSubnormals flush;
  // A block's own work grows with its height, so only many long columns pay for a tall one.
  const Index size = whole.rows, most = whole.columns <= 32 ? kPad<T> : size <= 640 ? 16 : 32;
  const Index blocks = ceil_div(t.k - t.width, most);
  const bool back = to == Basis::kOriginal;
  Scratch scratch(alone);
  const Matrix<T> rows = scratch.matrix<T>(most, size), columns = scratch.matrix<T>(size + most, most);
  const Matrix<T> along = scratch.matrix<T>(most, whole.columns);
  for (Index turn = 0; turn < blocks && !alone.interrupted(); turn++) {
    const Index top = (back ? blocks - 1 - turn : turn) * most, m = size - top, b = std::min(most, m);
    const Matrix<T> v = rows.block(0, top, b, m), x = whole.block(top, 0, m, whole.columns);
    const Matrix<T> flipped = columns.block(0, 0, m, b), small = columns.block(size, 0, b, b);
    const Matrix<T> y = along.block(0, 0, b, whole.columns);
    load_reflectors(t, top, {top, size}, rows.block(0, 0, b, size));
    transpose(alone, v, flipped);
    product(alone, plain(v), flipped, small, {}, Shape::kSymmetric);
    product(alone, plain(v), x, y);
    chain_reflections(small, y, y, {0, y.columns}, back);
    product(alone, plain(flipped), y, x, {-1, 1, x.data});
  }
}

// A whole symmetric F becomes Q F Q^T, or Q^T F Q on the way `to` the reduced basis.
template <class T>
void reflect_in_strips(const Team& team, const Reduced& t, Matrix<T> f, Basis to) {
  constexpr Index b = 16;
  const Index blocks = ceil_div(t.k - t.width - 1, b);
  const bool back = to == Basis::kOriginal;
  Scratch scratch(team);
  Strips<T, b> strips(team, scratch, source_of(f), t.k);
  const Matrix<T> rows = scratch.matrix_each<T>(b, strips.size);
  Index last = strips.size;
  for (Index turn = 0; turn < blocks; turn++) {
    if (turn % 8 == 7 && team.all_interrupted()) return;
    const Index top = (back ? blocks - 1 - turn : turn) * b, first = std::min(top, last);
    load_reflectors(t, top, {first, strips.size}, rows);
    transpose(team.alone(), rows.block(0, first, b, strips.size - first), strips.next_block(first));
    strips.cross(0, first);
    strips.form_term(0, last = top, back);
  }
  strips.cross(0, last, false);
  strips.write(f);
}

// The same for a small F, which stays in one core's cache. It is reflected where it lies, by the formula of strips.h.
template <class T>
void reflect_in_place(const Team& alone, const Reduced& t, Matrix<T> f, Basis to) {
  const Index size = f.rows, most = size <= 48 ? kPad<T> : size <= 192 ? 16 : 32, blocks = ceil_div(t.k - 2, most);
  const bool back = to == Basis::kOriginal;
  Scratch scratch(alone);
  const Matrix<T> rows = scratch.matrix<T>(4 * most, size), columns = scratch.matrix<T>(size + most, most);
  for (Index turn = 0; turn < blocks; turn++) {
    const Index top = (back ? blocks - 1 - turn : turn) * most, m = size - top, b = std::min(most, m);
    // V lies on both sides of Y, so that one product of twice the depth makes both terms.
    const Matrix<T> v = rows.block(0, top, b, m), y = rows.block(b, 0, b, size), z = rows.block(3 * b, top, b, m);
    const Matrix<T> flipped = columns.block(0, 0, m, b), small = columns.block(size, 0, b, b);
    for (Index row : {Index{0}, 2 * b}) load_reflectors(t, top, {top, size}, rows.block(row, 0, b, size));
    transpose(alone, v, flipped);
    product(alone, plain(v), flipped, small);
    // Only the rows from `top` on are kept whole, and on the way back a block of rows joins them.
    if (back && turn > 0) transpose(alone, f.block(top + b, top, m - b, b), f.block(top, top + b, b, m - b));
    chain_reflections(small, v, z, {0, m}, back);
    transpose(alone, z, flipped);
    product(alone, plain(z), f.block(top, 0, m, size), y);
    product(alone, plain(y).at(0, top), flipped, small);
    product(alone, plain(small), v, y.block(0, top, b, m), {-0.5, 1, y.data + top});
    product(alone, transposed(v), y.block(0, 0, b, top), f.block(top, 0, m, top), {-1, 1, f[top]});
    product(alone, transposed(v), rows.block(b, top, 2 * b, m), f.block(top, top, m, m), {-1, 1, f[top] + top},
            Shape::kSymmetric);
  }
  for (Index top = most; !back && top < blocks * most; top += most)
    transpose(alone, f.block(top, top - most, size - top, most), f.block(top - most, top, most, size - top));
}

// A smaller matrix has too little work to pay for what passes between cores.
inline bool is_reflected_alone(Index k) { return k < 320; }

template <class T>
void change_basis(const Team& team, const Reduced& t, Matrix<T> f, Basis to) {
  [[maybe_unused]] const FlushSubnormals flush;
  if (!is_reflected_alone(t.k)) return reflect_in_strips(team, t, f, to);
  if (t.k > 2) team.narrowed(true, [&](const Team& alone) { return reflect_in_place(alone, t, f, to), 0; });
}

}  // namespace bures

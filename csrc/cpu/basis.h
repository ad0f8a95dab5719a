// The change of basis by the Q of a reduction.
#pragma once
#include "band.h"

namespace bures {

enum class Basis { kOriginal, kReduced };

// The reflectors from `top` on, in some of their columns, which count from `top` too.
template <class T>
void load_reflectors(const Reduced& t, Index top, Range columns, Matrix<T> v) {
  for (Index i = top; i < top + v.rows; i++) {
    const Index first = std::max(top + columns.begin, i / kPad<double> * kPad<double>);
    const Index count = i + t.width < t.k ? std::min(top + columns.end, t.k) - first : 0;
    std::fill(v[i - top] + columns.begin, v[i - top] + columns.end, T{0});
    if (count > 0) std::copy_n(t.reflectors[i] + first, count, v[i - top] + first - top);
  }
}

// X becomes Q X, or Q^T X on the way `to` the reduced basis. Members take columns.
inline void reflect_columns(const Team& team, const Reduced& t, Matrix<double> whole, Basis to) {
  [[maybe_unused]] const FlushSubnormals flush;
  const Range mine = team.share(whole.columns, kPad<double>);
  const Index size = whole.rows, most = mine.size() > 32 ? 32 : 8, blocks = ceil_div(t.k - t.width, most);
  const bool back = to == Basis::kOriginal;
  team.guarded([&] {
    const Team alone = team.alone();
    Scratch own(alone);
    const Matrix<double> rows = own.matrix<double>(most, size), columns = own.matrix<double>(size + most, most);
    const Matrix<double> along = own.matrix<double>(most, mine.size());
    for (Index turn = 0; turn < blocks && mine.size() && !team.interrupted(); turn++) {
      const Index top = (back ? blocks - 1 - turn : turn) * most, m = size - top, b = std::min(most, m);
      const Matrix<double> v = rows.block(0, 0, b, m), x = whole.block(top, mine.begin, m, mine.size());
      const Matrix<double> flipped = columns.block(0, 0, m, b), small = columns.block(size, 0, b, b);
      const Matrix<double> y = along.block(0, 0, b, mine.size());
      load_reflectors(t, top, {0, m}, v);
      transpose(alone, v, flipped);
      product(alone, plain(v), flipped, small);
      product(alone, plain(v), x, y);
      chain_reflections(small, y, y, {0, y.columns}, back);
      product(alone, plain(flipped), y, x, {-1, 1, x.data});
    }
  });
  team.barrier();
}

// A whole symmetric F becomes Q F Q^T, or Q^T F Q on the way `to` the reduced basis.
// A block of reflections is I - V^T Z. With Y = Z F - (Z F Z^T) V / 2, it takes V^T Y + Y^T V off F.
template <class T>
void reflect_in_blocks(const Team& team, const Reduced& t, Matrix<T> f, Basis to) {
  [[maybe_unused]] const FlushSubnormals flush;
  constexpr Index pad = kPad<T>;
  const Index size = f.rows, most = size <= 48 ? pad : size <= 192 ? 16 : size <= 768 && team.size == 1 ? 32 : 64;
  const Index blocks = ceil_div(t.k - t.width - 1, most);
  const bool back = to == Basis::kOriginal;
  const Team alone = team.alone();
  Scratch scratch(team);
  const Matrix<T> rows = scratch.matrix<T>(4 * most, size), columns = scratch.matrix<T>(size + most, most);
  for (Index turn = 0; turn < blocks; turn++) {
    const Index top = (back ? blocks - 1 - turn : turn) * most, m = size - top, b = std::min(most, m);
    if (size > kBlockRows && team.all_interrupted()) return;
    // V lies on both sides of Y, so that one product of twice the depth makes both terms.
    const Matrix<T> v = rows.block(0, top, b, m), y = rows.block(b, 0, b, size), z = rows.block(3 * b, top, b, m);
    const Matrix<T> flipped = columns.block(0, 0, m, b), small = columns.block(size, 0, b, b);
    const Range mine = team.share(m, pad), wide = team.share(size, pad);
    auto flip = [&](Matrix<T> from) {
      transpose(alone, from.block(0, mine.begin, b, mine.size()), flipped.block(mine.begin, 0, mine.size(), b));
      team.barrier();
    };
    load_reflectors(t, top, mine, v), load_reflectors(t, top, mine, rows.block(2 * b, top, b, m));
    flip(v);
    product(team, plain(v), flipped, small);
    // Only the rows from `top` on are kept whole, and on the way back a block of rows joins them.
    if (back && turn > 0) transpose(team, f.block(top + b, top, m - b, b), f.block(top, top + b, b, m - b));
    team.barrier();
    chain_reflections(small, v, z, mine, back);
    flip(z);
    product(alone, plain(z), f.block(top, wide.begin, m, wide.size()), y.block(0, wide.begin, b, wide.size()));
    team.barrier();
    product(team, plain(y).at(0, top), flipped, small);
    team.barrier();
    const Matrix<T> part = y.block(0, top + mine.begin, b, mine.size());
    product(alone, plain(small), v.block(0, mine.begin, b, mine.size()), part, {-0.5, 1, part.data});
    team.barrier();
    product(team, transposed(v), y.block(0, 0, b, top), f.block(top, 0, m, top), {-1, 1, f[top]});
    product(team, transposed(v), rows.block(b, top, 2 * b, m), f.block(top, top, m, m), {-1, 1, f[top] + top},
            Shape::kSymmetric);
    team.barrier();
  }
  if (back) return;
  for (Index top = most; top < blocks * most; top += most)
    transpose(team, f.block(top, top - most, size - top, most), f.block(top - most, top, most, size - top));
}

// Each block hands most of F from one core to another, which a smaller matrix has too little work to pay for.
inline bool is_reflected_alone(Index k) { return k < 384; }

template <class T>
void change_basis(const Team& team, const Reduced& t, Matrix<T> f, Basis to) {
  if (t.k < 3) return;
  team.narrowed(is_reflected_alone(t.k), [&](const Team& workers) { return reflect_in_blocks(workers, t, f, to), 0; });
}

}  // namespace bures

// A product of two Sources of any size, packed a block at a time so that neither is ever copied whole.
#pragma once
#include <functional>

#include "pack.h"
#include "product.h"

namespace bures {

// Sides of a block of the result, and the depth packed at once: three such pieces fit in L2.
constexpr Index kResultBlock = 288, kPackDepth = 128;
// A float32 sum runs no longer than this before it is added in float64: rounding can be biased.
constexpr Index kLongestSum = 32 * kPackDepth;

// These rows and columns of `from`, as its transposition flag shows them.
inline void want(Ahead& ahead, const Source& from, Range rows, Range columns) {
  if (from.is_transposed) std::swap(rows, columns);
  if (rows.size() > 0 && columns.size() > 0)
    from.visit([&](const auto* data) {
      ahead.add(data + rows.begin * from.stride + columns.begin, rows.size(), columns.size(), from.stride);
    });
}

// A B in `scratch`, whole on return. With Shape::kUpper, it is known to be symmetric.
// A member calls `before` with each piece of the depth that it is about to pack, for each block of the result.
template <class T>
Matrix<T> multiply(const Team& team, Scratch& scratch, const Source& a, const Source& b, Shape shape = Shape::kFull,
                   const std::function<void(Range)>& before = nullptr) {
  const Index n = a.height(), m = b.width(), depth = a.width();
  const bool upper = shape == Shape::kUpper, is_gram = upper && a.data == b.data;
  const Index down = ceil_div(n, kResultBlock), across = ceil_div(m, kResultBlock);
  const Index blocks = upper ? down * (down + 1) / 2 : down * across;
  Index splits = sizeof(T) == 4 ? ceil_div(depth, kLongestSum) : 1;
  const Index to_keep_busy = std::min<Index>(team.size, ceil_div(2 * team.size, blocks));
  splits = std::min(round_up(splits, to_keep_busy), ceil_div(depth, 16));

  const Index rows = round_up(n, kPad<T>);
  const Matrix<T> parts = scratch.matrix<T>(splits * rows, m);
  team.guarded([&] {
    const Team alone = team.alone();
    Scratch own(alone);
    const Index height = std::min(n, kResultBlock), chunk = std::min(depth, kPackDepth);
    const Matrix<T> left = a.is_transposed ? own.matrix<T>(chunk, height) : own.matrix<T>(height, chunk);
    const Matrix<T> right = own.matrix<T>(chunk, std::min(m, kResultBlock));
    Index task = 0;
    for (Index split = 0; split < splits; split++)
      for (Index row = 0; row < down; row++)
        for (Index column = upper ? row : 0; column < across; column++) {
          if (task++ % team.size != team.rank) continue;
          const Range is = part_of(n, row, down, kPad<T>), js = part_of(m, column, across, kPad<T>);
          const Range ks = part_of(depth, split, splits, 16);
          const Matrix<T> c = parts.block(split * rows + is.begin, js.begin, round_up(is.size(), kPad<T>),
                                          round_up(js.size(), kPad<T>));
          const bool diagonal = upper && row == column, is_packed = diagonal && is_gram;
          for (Index k = ks.begin; k < ks.end && !team.interrupted(); k += chunk) {
            const Range piece{k, std::min(k + chunk, ks.end)};
            const Index padded = round_up(piece.size(), kPad<T>);
            if (before) before(piece);
            pack(b, piece, js, right.block(0, 0, padded, c.columns));
            Left<T> factor = transposed(right);
            if (!is_packed && a.is_transposed) {
              pack_stored(a, piece, is, left.block(0, 0, padded, c.rows));
              factor = transposed(left);
            } else if (!is_packed) {
              pack_stored(a, is, piece, left.block(0, 0, c.rows, padded));
              factor = plain(left);
            }
            Ahead ahead;
            const Range next{piece.end, std::min(piece.end + chunk, ks.end)};
            want(ahead, b, next, js);
            if (!is_packed) want(ahead, a, is, next);
            product(alone, factor, right.block(0, 0, piece.size(), c.columns), c, {1, T(k > ks.begin), c.data},
                    diagonal ? Shape::kUpper : Shape::kFull, &ahead);
          }
        }
  });
  team.barrier();
  if (splits > 1) {
    for (Index top = team.rank * kPad<T>; top < rows; top += team.size * kPad<T>)
      for (Index i = top; i < top + kPad<T>; i++)
        for (Index j = upper ? top : 0; j < parts.columns; j += kWide) {
          Wide sum = {};
          for (Index split = 0; split < splits; split++) sum += load_wide(parts[split * rows + i] + j);
          store_wide(parts[i] + j, sum);
        }
    team.barrier();
  }
  return parts.block(0, 0, rows, parts.columns);
}

// A symmetric A B in full, for the cost of half.
template <class T>
Matrix<T> symmetric_product(const Team& team, Scratch& scratch, const Source& a, const Source& b) {
  const Matrix<T> c = multiply<T>(team, scratch, a, b, Shape::kUpper);
  mirror(team, c, Half::kUpper);
  return c;
}

inline void multiply_into(const Team& team, const Source& a, const Source& b, const Tensor& out) {
  const bool symmetric = a.data == b.data && a.is_double == b.is_double && a.is_transposed != b.is_transposed &&
                         a.rows == b.rows && a.columns == b.columns && !a.is_prepared() && !b.is_prepared();
  out.visit([&](auto* data) {
    using T = std::remove_pointer_t<decltype(data)>;
    Scratch scratch(team);
    unpack(team, symmetric ? symmetric_product<T>(team, scratch, a, b) : multiply<T>(team, scratch, a, b), out);
  });
}

}  // namespace bures

// The one matrix product, on padded scratch matrices: C = alpha A B + beta D.
// A register tile is kTileRows x 3 vectors. A is broadcast, so it may have any strides; B's rows are loaded whole.
#pragma once
#include <cmath>

#include "scratch.h"

namespace bures {

template <class T>
struct Left {
  const T* data;
  Index row_stride, depth_stride;
  Left at(Index row, Index depth) const {
    return {data + row * row_stride + depth * depth_stride, row_stride, depth_stride};
  }
};
template <class T>
Left<T> plain(Matrix<T> a) {
  return {a.data, a.stride, 1};
}
template <class T>
Left<T> transposed(Matrix<T> a) {
  return {a.data, 1, a.stride};
}

// D has C's stride and may be C. It is not read where beta is zero.
template <class T>
struct Blend {
  T alpha = 1, beta = 0;
  const T* d = nullptr;
};

enum class Shape {
  kFull,
  kUpper,      // only the blocks of kPad x kPad on and above the diagonal
  kSymmetric,  // those, then mirrored
};

constexpr int kTileVectors = 3;
// A block of A this deep and this high stays in L2 while panels of B pass through L1.
constexpr Index kBlockDepth = 256, kBlockRows = 256;

template <class T, int Vectors>
void tiles(Index rows, Index depth, Left<T> a, const T* b, Index b_stride, T* c, Index c_stride, Blend<T> blend) {
  for (Index top = 0; top < rows; top += kTileRows) {
    Vec<T> sums[kTileRows][Vectors] = {};
    const T* column = a.data + top * a.row_stride;
    const T* row = b;
    for (Index k = 0; k < depth; k++, column += a.depth_stride, row += b_stride) {
      Vec<T> right[Vectors];
#pragma GCC unroll 3
      for (int v = 0; v < Vectors; v++) right[v] = load(row + v * kLanes<T>);
#pragma GCC unroll 8
      for (int i = 0; i < kTileRows; i++) {
        const T left = column[i * a.row_stride];
#pragma GCC unroll 3
        for (int v = 0; v < Vectors; v++) sums[i][v] += left * right[v];
      }
    }
    const bool adds = blend.beta != 0;
#pragma GCC unroll 8
    for (int i = 0; i < kTileRows; i++)
#pragma GCC unroll 3
      for (int v = 0; v < Vectors; v++) {
        const Index at = (top + i) * c_stride + v * kLanes<T>;
        store(c + at, adds ? blend.alpha * sums[i][v] + blend.beta * load(blend.d + at) : blend.alpha * sums[i][v]);
      }
  }
}

// Copies the strip of rows at `top`, right of its diagonal block, to the columns below that block.
template <class T>
void mirror_strip(Matrix<T> c, Index top) {
  constexpr Index lanes = kLanes<T>;
  for (Index i = top; i < top + kPad<T>; i += lanes)
    for (Index j = top + kPad<T>; j < c.columns; j += lanes) transpose_block(c[i] + j, c.stride, c[j] + i, c.stride);
}

// This member's rows of an upper triangle, which hold an even share of its area.
inline Range share_of_triangle(const Team& team, Index size, Index unit) {
  auto edge = [&](int rank) {
    return std::min(size, Index(size * (1 - std::sqrt(1 - double(rank) / team.size)) / unit + 0.5) * unit);
  };
  return team.size == 1 ? Range{0, size}
                        : Range{edge(team.rank), team.rank + 1 < team.size ? edge(team.rank + 1) : size};
}

// The depth is b.rows. Members take strips of C's rows. There is no barrier: C is whole after the caller's next one.
template <class T>
void product(const Team& team, Left<T> a, Matrix<T> b, Matrix<T> c, Blend<T> blend = {}, Shape shape = Shape::kFull) {
  constexpr Index lanes = kLanes<T>, strip = kPad<T>, panel = kTileVectors * lanes;
  const bool full = shape == Shape::kFull;
  const Range rows = full ? team.share(c.rows, strip) : share_of_triangle(team, c.rows, strip);
  const Index step = b.rows <= kBlockDepth ? b.rows : ceil_div(b.rows, ceil_div(b.rows, kBlockDepth));
  const bool is_long = double(b.rows) * c.rows * c.columns > kWorkPerPoll;
  for (Index k = 0; k < b.rows; k += step, blend = {blend.alpha, 1, c.data}) {
    const Index depth = std::min(step, b.rows - k);
    auto run = [&](Index i, Index height, Index j, Index width) {
      const auto kernel = width == panel ? tiles<T, 3> : width == lanes ? tiles<T, 1> : tiles<T, 2>;
      const T* d = blend.d ? blend.d + i * c.stride + j : nullptr;
      kernel(height, depth, a.at(i, k), b[k] + j, b.stride, c[i] + j, c.stride, {blend.alpha, blend.beta, d});
    };
    for (Index first = rows.begin; first < rows.end; first += kBlockRows) {
      const Index last = std::min(first + kBlockRows, rows.end);
      if (is_long && team.interrupted()) return;
      for (Index j = full ? 0 : first, width; j < c.columns; j += width) {
        // Four vectors go as two and two: a tile of one is bound by its loads.
        width = c.columns - j == 4 * lanes ? 2 * lanes : std::min(panel, c.columns - j);
        const Index whole = full ? last : std::min(last, (j / strip + 1) * strip);
        run(first, whole - first, j, width);
        for (Index i = whole; i < std::min(last, j + width); i += strip) run(i, strip, i, j + width - i);
      }
    }
  }
  if (shape == Shape::kSymmetric)
    for (Index top = rows.begin; top < rows.end; top += strip) mirror_strip(c, top);
}

// With rows of one vector, a whole matrix fits the registers and the general product is mostly overhead.
template <class T>
struct Small {
  static constexpr int n = kLanes<T>;
  Vec<T> rows[n];

  static bool holds(const Team& team, Matrix<T> m) { return team.size == 1 && m.stride == n && m.rows == n; }

  // Adds A B, where A(i, k) is a[i * RowStride + k * DepthStride].
  template <int RowStride, int DepthStride>
  BURES_INLINE void add_product(const T* a, const T* b, Index depth) {
    for (Index k = 0; k < depth; k++) {
      const Vec<T> right = load(b + k * n);
#pragma GCC unroll 16
      for (int i = 0; i < n; i++) rows[i] += a[i * RowStride + k * DepthStride] * right;
    }
  }

  // to = alpha (these rows) + beta d
  BURES_INLINE void blend_into(T* to, T alpha, T beta, const T* d) const {
#pragma GCC unroll 16
    for (int i = 0; i < n; i++) store(to + i * n, alpha * rows[i] + beta * load(d + i * n));
  }
};

}  // namespace bures

// The one matrix product, on padded scratch matrices: C = alpha A B + beta D.
// A register tile is kTileRows x 3 vectors. A is broadcast, so it may have any strides; B's rows are loaded whole.
#pragma once
#include <array>
#include <cmath>

#include "scratch.h"

namespace bures {

template <class T>
struct Left {
  const T* data;
  Index row_stride, depth_stride, tile_stride = kTileRows * row_stride;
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

template <Index Count, int Locality, class T>
BURES_INLINE void prefetch_span(const T* first) {
  for (Index j = 0; j < Count; j += 64 / sizeof(T)) __builtin_prefetch(first + j, 0, Locality);
  if (Count * sizeof(T) % 64) __builtin_prefetch(first + Count - 1, 0, Locality);
}

// Parts of the caller's tensors that will be wanted after a product. Its tiles fetch a few rows each, so that the wait
// for memory passes while they multiply.
class Ahead {
 public:
  template <class S>
  void add(const S* first, Index rows, Index columns, Index stride) {
    constexpr Index size = sizeof(S);
    parts_[count_++] = {reinterpret_cast<const char*>(first), 0, rows, columns * size, stride * size, 0};
  }

  void spread_over(Index tiles) {
    for (int n = 0; n < count_; n++) parts_[n].pace = ceil_div(parts_[n].rows, std::max<Index>(tiles, 1));
  }

  BURES_INLINE void fetch_some() {
    for (Part* part = parts_; part < parts_ + count_; part++)
      for (const Index end = std::min(part->done + part->pace, part->rows); part->done < end; part->done++)
        for (Index j = 0; j < part->bytes; j += 64)
          __builtin_prefetch(part->first + part->done * part->stride + j, 0, 2);
  }

 private:
  struct Part {
    const char* first;
    Index done, rows, bytes, stride, pace;
  } parts_[2];
  int count_ = 0;
};

constexpr int kTileVectors = 3;
// A block of A this deep and this high stays in L2 while panels of B pass through L1.
constexpr Index kBlockDepth = 256, kBlockRows = kVectorBytes == 64 ? 256 : 128;
// Operands with more bytes than this come from beyond L2, in pieces too short for the hardware prefetcher.
constexpr Index kNearBytes = 384 << 10;

// fetch(top) is called before each tile, to ask for memory that will be wanted soon.
template <class T, int Vectors, class Fetch>
BURES_INLINE void tiles(Index rows, Index depth, Left<T> a, const T* b, Index b_stride, T* c, Index c_stride,
                        Blend<T> blend, Fetch fetch) {
  for (Index top = 0; top < rows; top += kTileRows, a.data += a.tile_stride) {
    fetch(top);
    Vec<T> sums[kTileRows][Vectors] = {};
    const T *column = a.data, *row = b;
#pragma GCC unroll 2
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

// If `Far`, each tile fetches its part of C and a share of B's next panel. Past the last may lie another core's memory.
template <class T, int Vectors, bool Far>
void panel_product(Index rows, Index depth, Left<T> a, const T* b, Index b_stride, T* c, Index c_stride, Blend<T> blend,
                   bool is_last, Ahead* ahead) {
  constexpr Index width = Vectors * kLanes<T>;
  const Index share = Far && !is_last ? std::min<Index>(ceil_div(depth * kTileRows, rows), 16) : 0;
  tiles<T, Vectors>(rows, depth, a, b, b_stride, c, c_stride, blend, [=](Index top) __attribute__((always_inline)) {
    if (ahead) ahead->fetch_some();
    for (int i = 0; Far && i < kTileRows; i++) prefetch_span<width, 3>(c + (top + i) * c_stride);
    for (Index k = top / kTileRows * share, end = std::min(k + share, depth); k < end; k++)
      prefetch_span<width, 2>(b + k * b_stride + width);
  });
}

// Four vectors go as two and two: a tile of one is bound by its loads.
inline Index vectors_in_panel(Index remaining) { return remaining == 4 ? 2 : std::min<Index>(kTileVectors, remaining); }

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

// The rows of a transposed A, a tile after another, so that a tile reads whole cache lines in order.
template <class T>
Left<T> interleaved(Left<T> a, Index rows, Index depth, T* room) {
  for (Index k = 0; k < depth; k++)
    for (Index top = 0; top < rows; top += kTileRows)
      std::memcpy(room + top * depth + k * kTileRows, a.at(top, k).data, kTileRows * sizeof(T));
  return {room, 1, kTileRows, kTileRows * depth};
}

// Some rows of C, on one thread. With `room`, blocks of A are interleaved there first.
template <class T, bool Far>
void product_rows(const Team& team, Range rows, Left<T> a, Matrix<T> b, Matrix<T> c, Blend<T> blend, bool full, T* room,
                  Ahead* ahead) {
  constexpr Index lanes = kLanes<T>, strip = kPad<T>;
  const Index step = b.rows <= kBlockDepth ? b.rows : ceil_div(b.rows, ceil_div(b.rows, kBlockDepth));
  const bool is_long = double(b.rows) * c.rows * c.columns > kWorkPerPoll;
  if (ahead)
    ahead->spread_over(ceil_div(b.rows, step) * rows.size() / kTileRows * ceil_div(c.columns, kTileVectors * lanes) /
                       (full ? 1 : 2));
  for (Index k = 0; k < b.rows; k += step, blend = {blend.alpha, 1, c.data})
    for (Index first = rows.begin; first < rows.end; first += kBlockRows) {
      const Index depth = std::min(step, b.rows - k), last = std::min(first + kBlockRows, rows.end);
      if (is_long && team.interrupted()) return;
      const Left<T> block = Far && room ? interleaved(a.at(first, k), last - first, depth, room) : a.at(first, k);
      auto run = [&](Index i, Index height, Index j, Index width) {
        static constexpr std::array kernels{panel_product<T, 1, Far>, panel_product<T, 2, Far>,
                                            panel_product<T, 3, Far>};
        const T* d = blend.d ? blend.d + i * c.stride + j : nullptr;
        Left<T> part = block;
        part.data += (i - first) / kTileRows * block.tile_stride;
        kernels[width / lanes - 1](height, depth, part, b[k] + j, b.stride, c[i] + j, c.stride,
                                   {blend.alpha, blend.beta, d}, j + width == c.columns, ahead);
      };
      for (Index j = full ? 0 : first, width; j < c.columns; j += width) {
        width = vectors_in_panel((c.columns - j) / lanes) * lanes;
        const Index whole = full ? last : std::min(last, (j / strip + 1) * strip);
        run(first, whole - first, j, width);
        for (Index i = whole; i < std::min(last, j + width); i += strip) run(i, strip, i, j + width - i);
      }
    }
}

// The depth is b.rows. Members take strips of C's rows. There is no barrier: C is whole after the caller's next one.
template <class T>
void product(const Team& team, Left<T> a, Matrix<T> b, Matrix<T> c, Blend<T> blend = {}, Shape shape = Shape::kFull,
             Ahead* ahead = nullptr) {
  const bool full = shape == Shape::kFull;
  const Range rows = full ? team.share(c.rows, kPad<T>) : share_of_triangle(team, c.rows, kPad<T>);
  if (c.rows < 32 || (c.rows + b.rows) * c.columns * Index{sizeof(T)} <= kNearBytes) {
    product_rows<T, false>(team, rows, a, b, c, blend, full, nullptr, ahead);
  } else {
    team.guarded([&] {
      Scratch own(team.alone());
      T* room = a.row_stride == 1 && c.columns > 256 ? own.array<T>(kBlockRows * kBlockDepth) : nullptr;
      product_rows<T, true>(team, rows, a, b, c, blend, full, room, ahead);
    });
  }
  if (shape == Shape::kSymmetric)
    for (Index top = rows.begin; top < rows.end; top += kPad<T>) mirror_strip(c, top);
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

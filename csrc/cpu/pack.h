// Copies between the caller's tensors and scratch matrices. Centring and scaling ride on the way in.
#pragma once
#include "scratch.h"

namespace bures {

// A tensor of row-major matrices, or of their transposes. `rows` and `columns` describe the storage.
struct Tensor {
  void* data;
  bool is_double, is_transposed;
  Index rows, columns;

  Index height() const { return is_transposed ? columns : rows; }
  Index width() const { return is_transposed ? rows : columns; }
  Tensor entry(Index index) const {
    Tensor one = *this;
    one.data = static_cast<char*>(data) + index * rows * columns * (is_double ? 8 : 4);
    return one;
  }
  template <class Body>
  BURES_INLINE void visit(Body body) const {
    is_double ? body(static_cast<double*>(data)) : body(static_cast<float*>(data));
  }
};

inline double element_of(const Tensor& t, Index i) {
  return t.is_double ? static_cast<double*>(t.data)[i] : static_cast<float*>(t.data)[i];
}
inline double diagonal_entry(const Tensor& t, Index j) { return element_of(t, j * (t.columns + 1)); }

// Entries of a row, less their means. A float64 mean is measured from the `first` row, as `Batch` of
// backends/operands.py explains.
template <class S, class Count>
BURES_INLINE Wide centred(const S* row, const S* first, const double* mean, Index j, Count n) {
  if constexpr (sizeof(S) == 8) return load_wide(row + j, n) - load_wide(first + j, n) - load_wide(mean + j, n);
  return load_wide(row + j, n) - load_wide(mean + j, n);
}

// One matrix whose stored element (i, j) is centred, if there are means, and multiplied by scales[i] * scale.
struct Source : Tensor {
  Index stride = columns;
  const double* mean = nullptr;
  const double* scales = nullptr;
  double scale = 1;

  bool is_prepared() const { return mean || scales || scale != 1; }
  Source flipped() const {
    Source other = *this;
    other.is_transposed = !is_transposed;
    return other;
  }
};

template <class T>
Source source_of(Matrix<T> m) {
  return {{m.data, std::is_same_v<T, double>, false, m.rows, m.columns}, m.stride};
}

// Strips of a wide tensor are too short for the hardware prefetcher.
constexpr Index kPrefetchRows = 4;
template <class S>
BURES_INLINE void prefetch_row(const S* row, Index count) {
  for (Index j = 0; j < count; j += 64 / sizeof(S)) __builtin_prefetch(row + j);
}

// Stored rows and columns of `from` into `to`, whose remainder is zeroed.
template <class T>
void pack_stored(const Source& from, Range rows, Range columns, Matrix<T> to) {
  const Index count = columns.size();
  const double* mean = from.mean ? from.mean + columns.begin : nullptr;
  from.visit([&](const auto* data) {
    for (Index i = rows.begin; i < rows.end; i++) {
      const auto* in = data + i * from.stride + columns.begin;
      if (count < from.columns && i + kPrefetchRows < from.rows) prefetch_row(in + kPrefetchRows * from.stride, count);
      T* out = to[i - rows.begin];
      const double scale = from.scales ? from.scales[i] * from.scale : from.scale;
      for (Index j = count / kLanes<T> * kLanes<T>; j < to.columns; j += kLanes<T>) store(out + j, Vec<T>{});
      if (mean)
        for_wides(count, [&, first = data + columns.begin](Index j, auto n) {
          store_wide(out + j, centred(in, first, mean, j, n) * scale);
        });
      else
        for_wides(count, [&](Index j, auto n) { store_wide(out + j, load_wide(in + j, n) * scale); });
    }
  });
  for (Index i = rows.size(); i < to.rows; i++) std::fill_n(to[i], to.columns, T{0});
}

// Rows and columns of `from`, as its transposition flag shows them, into `to`, whose remainder is zeroed.
template <class T>
void pack(const Source& from, Range rows, Range columns, Matrix<T> to) {
  if (!from.is_transposed) return pack_stored(from, rows, columns, to);
  constexpr Index lanes = kLanes<T>, span = 256;
  alignas(64) T staged[lanes * span];
  auto clip = [](Range whole, Index begin, Index size) {
    return Range{std::min(whole.begin + begin, whole.end), std::min(whole.begin + begin + size, whole.end)};
  };
  for (Index top = 0; top < to.rows; top += span) {
    const Index height = std::min(span, to.rows - top);
    for (Index j = 0; j < to.columns; j += lanes) {
      pack_stored(from, clip(columns, j, lanes), clip(rows, top, height), Matrix<T>{staged, lanes, height, height});
      for (Index i = 0; i < height; i += lanes) transpose_block(staged + i, height, to[top + i] + j, to.stride);
    }
  }
}

// The top left of `from` into all of `to`, by the whole team.
template <class T>
void pack(const Team& team, const Source& from, Index rows, Index columns, Matrix<T> to) {
  const Range mine = team.share(to.rows, kPad<T>);
  const Range filled{std::min(mine.begin, rows), std::min(mine.end, rows)};
  pack(from, filled, {0, columns}, to.block(mine.begin, 0, mine.size(), to.columns));
  team.barrier();
}

// `from` times `scale` into the top left of `to`, whose remainder is zeroed.
template <class T>
void unpack(const Team& team, Matrix<T> from, const Tensor& to, double scale = 1) {
  const Range mine = team.share(to.rows);
  to.visit([&](auto* data) {
    for (Index i = mine.begin; i < mine.end; i++) {
      auto* out = data + i * to.columns;
      const Index count = i < from.rows ? std::min(from.columns, to.columns) : 0;
      for_wides(count, [&](Index j, auto n) { store_wide(out + j, load_wide(from[i] + j) * scale, n); });
      std::fill(out + count, out + to.columns, 0);
    }
  });
}

inline void fill(const Team& team, const Tensor& to, double value) {
  const Range mine = team.share(to.rows * to.columns);
  to.visit([&](auto* data) { std::fill(data + mine.begin, data + mine.end, value); });
}

template <class T>
void transpose(const Team& team, Matrix<T> from, Matrix<T> to) {
  const Range mine = team.share(to.rows, kLanes<T>);
  for (Index i = mine.begin; i < mine.end; i += kLanes<T>)
    for (Index j = 0; j < to.columns; j += kLanes<T>) transpose_block(from[j] + i, from.stride, to[i] + j, to.stride);
  team.barrier();
}

enum class Half { kUpper, kLower };

// Completes a symmetric matrix from one half of it and its diagonal blocks of kPad.
template <class T>
void mirror(const Team& team, Matrix<T> m, Half known) {
  constexpr Index lanes = kLanes<T>, band = 32;
  for (Index top = 0; top < m.rows; top += band)
    for (Index j = top; j < m.columns && team.snake(top / band) == team.rank; j += lanes)
      for (Index i = top; i < std::min(top + band, j / kPad<T> * kPad<T>); i += lanes)
        known == Half::kUpper ? transpose_block(m[i] + j, m.stride, m[j] + i, m.stride)
                              : transpose_block(m[j] + i, m.stride, m[i] + j, m.stride);
  team.barrier();
}

inline Matrix<double> transposed_copy(const Team& team, Scratch& scratch, const Source& from) {
  const Matrix<double> to = scratch.matrix<double>(from.width(), from.height());
  pack(team, from.flipped(), from.width(), from.height(), to);
  return to;
}

// Writes entry(i, j, Z[i, j...], Z[j..., i]) for a square Z, a vector of columns at a time.
template <class T = double, class Entry>
void write_with_twins(const Team& team, const Source& z, const Tensor& out, Entry entry) {
  const Index d = out.rows;
  const Range mine = team.share(d, kWide);
  const T* values = static_cast<const T*>(z.data);
  out.visit([&](auto* data) {
    for (Index band = mine.begin; band < mine.end; band += 32)
      for (Index j = 0; j < d; j += kWide)
        for (Index top = band; top < std::min(band + 32, mine.end); top += kWide) {
          const Index rows = std::min(kWide, d - top), columns = std::min(kWide, d - j);
          Wide twins[kWide];
#pragma GCC unroll 8
          for (Index i = 0; i < kWide; i++)
            twins[i] = i < columns ? load_wide(values + (j + i) * z.stride + top, rows) : Wide{};
          transpose_registers<double>(twins);
          for (Index i = top; i < top + rows; i++)
            store_wide(data + i * d + j, entry(i, j, load_wide(values + i * z.stride + j, columns), twins[i - top]),
                       columns);
        }
  });
  team.barrier();
}

}  // namespace bures

// A pivoted factor as a triangle, with its columns in its pivots' order, and products that skip the triangle's zeros.
#pragma once
#include "cholesky.h"

namespace bures {

// Where each column of R stands in the triangle.
inline const int32_t* places_of(const Team& team, Scratch& scratch, Factor factor) {
  int32_t* places = scratch.array<int32_t>(factor.d);
  if (team.leads()) {
    std::fill_n(places, factor.d, -1);
    int32_t next = 0;
    for (Index i = 0, rank = factor.rank(); i < rank; i++)
      if (places[factor.pivots[i]] < 0) places[factor.pivots[i]] = next++;
    for (Index j = 0; j < factor.d; j++)
      if (places[j] < 0) places[j] = next++;
  }
  team.barrier();
  return places;
}

// Column j of the first rows of R becomes row places[j] of `to`, whose other rows are zeroed.
template <class T>
void pack_columns(const Team& team, Factor factor, Index rank, const int32_t* places, Matrix<T> to) {
  const Index d = factor.d;
  for (Index i = d; team.leads() && i < to.rows; i++) std::fill_n(to[i], to.columns, T{0});
  const Range mine = team.share(d, kWide);
  for (Index band = 0; band < to.columns; band += 32)
    for (Index j = mine.begin; j < mine.end; j += kWide)
      for (Index top = band; top < std::min(band + 32, to.columns); top += kWide) {
        const Index count = std::min(kWide, d - j);
        Wide block[kWide];
#pragma GCC unroll 8
        for (Index i = 0; i < kWide; i++)
          block[i] = top + i < rank ? load_wide(factor.r + (top + i) * d + j, count) : Wide{};
        transpose_registers<double>(block);
#pragma GCC unroll 8
        for (Index i = 0; i < kWide; i++)
          if (i < count) store_wide(to[places[j + i]] + top, block[i]);
      }
}

// The triangle of R's first rows, as many as `to` holds. The rest of `to` is zero.
template <class T>
void pack_triangle(const Team& team, Factor factor, Matrix<T> to) {
  const Index rank = factor.rank();
  const Range mine = share_of_triangle(team, to.rows, kPad<T>);
  for (Index i = mine.begin; i < mine.end; i++) {
    std::fill_n(to[i], to.columns, T{0});
    for (Index j = i; j < rank; j++) to[i][j] = factor.r[i * factor.d + factor.pivots[j]];
  }
  team.barrier();
}

// to[i][j] = from[order[i]][order[j]] for d variables, and zero beyond them.
template <class T>
void reorder(const Team& team, const Source& from, const int32_t* order, Index d, Matrix<T> to) {
  const Range mine = team.share(to.rows);
  from.visit([&](const auto* data) {
    for (Index i = mine.begin; i < mine.end; i++) {
      if (i + 1 < d) prefetch_row(data + order[i + 1] * from.stride, from.columns);
      const auto* row = i < d ? data + order[i] * from.stride : nullptr;
      T* out = to[i];
      for (Index j = 0; row && j < d; j++) out[j] = row[order[j]];
      std::fill(out + (row ? d : 0), out + to.columns, T{0});
    }
  });
  team.barrier();
}

// A square triangle X. Its products go a strip of rows at a time, which are dealt as a snake.
template <class T>
class Triangle {
 public:
  Triangle(Matrix<T> x, Half filled)
      : x_(x), is_upper_(filled == Half::kUpper), height_(std::clamp<Index>(x.rows / 16 / kUnit * kUnit, kUnit, 96)) {}

  // X^T F X for a symmetric F, in the blocks on and above the diagonal for a lower X, and on and below it for an upper.
  void sandwich(const Team& team, Matrix<T> f, Matrix<T> out) const {
    Scratch scratch(team);
    const Matrix<T> halves = scratch.matrix_each<T>(height_, x_.columns);
    for_strips(team, [&](Range rows) {
      const Range live = reach(rows);
      const Matrix<T> half = halves.block(0, 0, rows.size(), x_.columns);
      product(team.alone(), transposed(x_).at(rows.begin, live.begin), part(f, live, live),
              part(half, {0, half.rows}, live));
      for (Index left = live.begin; left < live.end; left += height_) {
        const Range columns = strip(left), depth = reach(columns);
        product(team.alone(), plain(half).at(0, depth.begin), part(x_, depth, columns), part(out, rows, columns));
      }
    });
  }

  // X^T X, in the blocks that `sandwich` leaves out and those on the diagonal.
  void gram(const Team& team, Matrix<T> out) const {
    for_strips(team, [&](Range rows) {
      const Range depth = reach(rows), columns = is_upper_ ? Range{rows.begin, x_.rows} : Range{0, rows.end};
      product(team.alone(), transposed(x_).at(rows.begin, depth.begin), part(x_, depth, columns),
              part(out, rows, columns));
    });
  }

 private:
  static constexpr Index kUnit = 192 / sizeof(T);  // whole panels at every vector width

  static Matrix<T> part(Matrix<T> m, Range rows, Range columns) {
    return m.block(rows.begin, columns.begin, rows.size(), columns.size());
  }
  Range strip(Index first) const { return {first, std::min(first + height_, x_.rows)}; }
  // The rows of X in which these columns are not zero.
  Range reach(Range columns) const { return is_upper_ ? Range{0, columns.end} : Range{columns.begin, x_.rows}; }

  template <class Body>
  void for_strips(const Team& team, Body body) const {
    for (Index turn = 0, count = ceil_div(x_.rows, height_); turn < count && !team.interrupted(); turn++)
      if (team.snake(turn) == team.rank) body(strip((is_upper_ ? count - 1 - turn : turn) * height_));
    team.barrier();
  }

  const Matrix<T> x_;
  const bool is_upper_;
  const Index height_;
};

}  // namespace bures

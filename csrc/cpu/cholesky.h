// Pivoted Cholesky in float64, by the rule of backends/cholesky.py.
// Columns never move: the leader builds a panel of rows, then the team takes the panel off the whole matrix.
#pragma once
#include "polar.h"

namespace bures {

struct Factor {
  double* r;
  int32_t* pivots;
  Index d;
  Factor entry(Index i) const { return {r + i * d * d, pivots + i * d, d}; }
};

struct Cutoff {
  double own, largest;
};

// One row of R at a time. Each waits for the last, so the steps keep to whole vectors and one pass.
class Elimination {
 public:
  // `a` is read in the blocks on and below its diagonal.
  Elimination(Scratch& scratch, Matrix<double> a)
      : a_(a), remaining_(scratch.array<double>(3 * a.columns)), floor_(remaining_ + a.columns),
        unused_(floor_ + a.columns) {}

  void start(Cutoff cutoff) {
    double largest = 0;
    for (Index j = 0; j < a_.columns; j++) largest = std::max(largest, a_[j][j]);
    for (Index j = 0; j < a_.columns; j++) {
      remaining_[j] = a_[j][j];
      floor_[j] = cutoff.own * std::abs(a_[j][j]) + cutoff.largest * largest;
      unused_[j] = 1;
    }
    Best best;
    for (Index j = 0; j < a_.columns; j += kWide) best.offer(load(remaining_ + j), load(floor_ + j), columns_from(j));
    best_ = best;
  }

  // Writes row `index` of the panel and returns its pivot column, or -1 at the end of the rank.
  Index next_row(Matrix<double> panel, Index index) {
    const Wide square = max_lanes(best_.value);
    if (!(square[0] > 0)) return -1;
    const auto p = static_cast<Index>(max_lanes(best_.value == square ? best_.column : Wide{})[0]);
    const double pivot = std::sqrt(square[0]);
    Best best;
    Index j = 0;
    for (; j + 4 * kWide <= a_.columns; j += 4 * kWide) eliminate<4>(panel, index, p, pivot, j, best);
    for (; j + 2 * kWide <= a_.columns; j += 2 * kWide) eliminate<2>(panel, index, p, pivot, j, best);
    if (j < a_.columns) eliminate<1>(panel, index, p, pivot, j, best);
    best_ = best;
    return p;
  }

 private:
  // Each lane's candidate for the next pivot.
  struct Best {
    Wide value = {}, column = {};
    BURES_INLINE void offer(Wide remaining, Wide floor, Wide columns) {
      const Wide candidate = remaining > floor ? remaining : Wide{};
      column = candidate > value ? columns : column;
      value = larger(candidate, value);
    }
  };

  BURES_INLINE static Wide columns_from(Index j) {
    constexpr double lanes[] = {0, 1, 2, 3, 4, 5, 6, 7};
    return load(lanes) + double(j);
  }

  BURES_INLINE Wide entries(Index p, Index j) const {
    if (j <= p) return load(a_[p] + j);
    Wide column = {};
#pragma GCC unroll 8
    for (Index lane = 0; lane < kWide; lane++) column[lane] = a_[j + lane][p];
    return column;
  }

  template <int Vectors>
  BURES_INLINE void eliminate(Matrix<double> panel, Index index, Index p, double pivot, Index first, Best& best) const {
    Wide known[Vectors] = {};
    for (Index i = 0; i < index; i++)
      for (int v = 0; v < Vectors; v++) known[v] += panel[i][p] * load(panel[i] + first + v * kWide);
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; v++) {
      const Index j = first + v * kWide;
      const Wide columns = columns_from(j), limit = Wide{} + pivot;
      const Wide unused = columns == double(p) ? Wide{} : load(unused_ + j);
      const Wide free = (entries(p, j) - known[v]) * (unused * (1 / pivot));
      const Wide row = columns == double(p) ? limit : larger(free < limit ? free : limit, -limit);
      const Wide remaining = (load(remaining_ + j) - row * row) * unused;
      store(panel[index] + j, row), store(unused_ + j, unused), store(remaining_ + j, remaining);
      best.offer(remaining, load(floor_ + j), columns);
    }
  }

  const Matrix<double> a_;
  double *const remaining_, *const floor_, *const unused_;
  Best best_;
};

// With `leave_residual`, `a` ends as A - R^T R below its diagonal.
inline void cholesky(const Team& team, Matrix<double> a, Cutoff cutoff, Factor out, bool leave_residual) {
  const Index d = out.d, height = std::min<Index>(d, d > 256 ? 64 : 32);
  Scratch scratch(team);
  const Matrix<double> panel = scratch.matrix<double>(height, d);
  Elimination elimination(scratch, a);
  if (team.leads()) {
    elimination.start(cutoff);
    std::fill_n(out.pivots, d, -1);
  }
  Index rank = 0;
  for (bool more = true; more;) {
    const Index last = std::min(rank + height, d);
    for (Index i = rank; team.leads() && i < last; i++)
      if ((out.pivots[i] = elimination.next_row(panel, i - rank)) < 0) break;
    team.barrier();
    const Index rows = std::find(out.pivots + rank, out.pivots + last, -1) - (out.pivots + rank);
    unpack(team, panel, {out.r + rank * d, true, false, rows, d});
    rank += rows;
    more = rank == last && rank < d && !team.all_interrupted();
    if (more || leave_residual)
      product(team, transposed(panel), panel.block(0, 0, rows, a.columns), a, {-1, 1, a.data}, Shape::kLower);
    team.barrier();
  }
  fill(team, {out.r + rank * d, true, false, d - rank, d}, 0);
}

inline void factor_batch(const Team& team, const Batch& x, Cutoff cutoff, Factor out) {
  Scratch scratch(team);
  const Source rows = unit_rows(team, scratch, x);
  cholesky(team, multiply<double>(team, scratch, rows.flipped(), rows, Shape::kLower), cutoff, out, false);
}

inline void factor_matrix(const Team& team, const Tensor& matrix, Cutoff cutoff, Factor out) {
  Scratch scratch(team);
  const Matrix<double> a = scratch.matrix<double>(out.d, out.d);
  pack(team, Source{matrix}, out.d, out.d, a);
  cholesky(team, a, cutoff, out, false);
}

// Turns A into its symmetric part with rows and columns times `shrink`, in the blocks on and below the
// diagonal. Returns this member's share of |skew part|_F^2.
inline double balance(const Team& team, Matrix<double> a, const double* shrink) {
  Wide skew = {};
  for (Index top = team.rank * kPad<double>; top < a.rows; top += team.size * kPad<double>)
    for (Index row = top; row < top + kPad<double>; row += kWide)
      for (Index j = 0; j <= row; j += kWide) {
        alignas(64) double flipped[kWide * kWide];
        transpose_block(a[j] + row, a.stride, flipped, kWide);
        for (Index i = 0; i < kWide; i++) {
          const Wide lower = load(a[row + i] + j), half_gap = (load(flipped + i * kWide) - lower) * 0.5;
          skew += half_gap * half_gap * (j < row ? 2.0 : 1.0);
          store(a[row + i] + j, (lower + half_gap) * shrink[row + i] * load(shrink + j));
        }
      }
  return sum_lanes(skew);
}

inline void checked_cholesky(const Team& team, const Tensor& matrix, Cutoff cutoff, double lift, double limit,
                             Factor out) {
  const Index d = out.d;
  double norm = 0;
  matrix.visit([&](const auto* data) { norm = safe_norm(data, d * d); });
  Source unit{matrix};
  unit.scale = reciprocal_or_zero(norm);
  Scratch scratch(team);
  const Matrix<double> a = scratch.matrix<double>(d, d);
  double* sizes = scratch.array<double>(2 * a.rows + team.size);
  double *shrink = sizes + a.rows, *skew = shrink + a.rows;
  pack(team, unit, d, d, a);
  if (team.leads()) {
    double largest = 0;
    for (Index j = 0; j < d; j++) largest = std::max(largest, std::abs(a[j][j]));
    // With no diagonal, whatever else A holds must stay in the residual.
    for (Index j = 0; j < a.rows; j++) sizes[j] = std::sqrt(std::abs(a[j][j]) + lift * largest + 1e-100);
    for (Index j = 0; j < a.rows; j++) shrink[j] = 1 / sizes[j];
  }
  team.barrier();
  skew[team.rank] = balance(team, a, shrink);
  team.barrier();
  cholesky(team, a, cutoff, out, true);

  double misfit = 0;
  for (int member = 0; member < team.size; member++) misfit += skew[member];
  for (Index i = 0; i < d; i++) {
    const double size = sizes[i], corner = a[i][i] * size * size;
    misfit += corner * corner + 2 * sum_wides(i, [&](Index j, auto n) {
      const Wide entry = load_wide(a[i] + j, n) * load(sizes + j) * size;
      return entry * entry;
    });
  }
  const double scale = std::sqrt(misfit) <= limit ? std::sqrt(norm) : std::nan("");
  const Range mine = team.share(d);
  for (Index i = mine.begin; i < mine.end; i++)
    for (Index j = 0; j < d; j++) out.r[i * d + j] *= sizes[j] * scale;
}

}  // namespace bures

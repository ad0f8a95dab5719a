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

class Elimination {
 public:
  // `a` is read on and below its diagonal.
  Elimination(Scratch& scratch, Matrix<double> a, Index d)
      : a_(a), d_(d), remaining_(scratch.array<double>(3 * a.columns)), floor_(remaining_ + a.columns),
        unused_(floor_ + a.columns) {}

  void start(Cutoff cutoff) const {
    double largest = 0;
    for (Index j = 0; j < d_; j++) largest = std::max(largest, a_[j][j]);
    for (Index j = 0; j < a_.columns; j++) {
      remaining_[j] = j < d_ ? a_[j][j] : 0;
      floor_[j] = cutoff.own * std::abs(remaining_[j]) + cutoff.largest * largest;
      unused_[j] = j < d_;
    }
  }

  // Writes row `index` of the panel and returns its pivot column, or -1 at the end of the rank.
  Index next_row(Matrix<double> panel, Index index) const {
    const Index p = best_column();
    if (p < 0) return p;
    double* row = panel[index];
    std::copy_n(a_[p], p, row);
    for (Index j = p; j < a_.columns; j++) row[j] = a_[j][p];
    Index j = 0;
    for (; j + 4 * kWide <= a_.columns; j += 4 * kWide) subtract_known<4>(panel, index, p, j);
    for (; j < a_.columns; j += kWide) subtract_known<1>(panel, index, p, j);
    const double pivot = std::sqrt(remaining_[p]), inverse = 1 / pivot;
    for (j = 0; j < a_.columns; j += kWide) {
      Wide v = load(row + j) * inverse * load(unused_ + j);
      v = v > pivot ? Wide{} + pivot : v;
      v = v < -pivot ? Wide{} - pivot : v;
      store(row + j, v);
      store(remaining_ + j, load(remaining_ + j) - v * v);
    }
    row[p] = pivot;
    unused_[p] = 0;
    return p;
  }

 private:
  Index best_column() const {
    Wide best = {}, where = {}, column;
    for (Index lane = 0; lane < kWide; lane++) column[lane] = lane;
    for (Index j = 0; j < a_.columns; j += kWide, column += double(kWide)) {
      const Wide v = load(remaining_ + j) * load(unused_ + j);
      const Wide candidate = v > load(floor_ + j) ? v : Wide{};
      where = candidate > best ? column : where;
      best = candidate > best ? candidate : best;
    }
    double value = 0, at = -1;
    for (Index lane = 0; lane < kWide; lane++) {
      at = best[lane] > value ? where[lane] : at;
      value = std::max<double>(value, best[lane]);
    }
    return static_cast<Index>(at);
  }

  template <int Vectors>
  BURES_INLINE static void subtract_known(Matrix<double> panel, Index index, Index p, Index j) {
    Wide sums[Vectors] = {};
    for (Index i = 0; i < index; i++)
      for (int v = 0; v < Vectors; v++) sums[v] += panel[i][p] * load(panel[i] + j + v * kWide);
    double* row = panel[index] + j;
    for (int v = 0; v < Vectors; v++) store(row + v * kWide, load(row + v * kWide) - sums[v]);
  }

  const Matrix<double> a_;
  const Index d_;
  double *const remaining_, *const floor_, *const unused_;
};

// Writes `scale` times the factor of `a`. With `leave_residual`, `a` ends as A - R^T R below its diagonal.
inline void cholesky(const Team& team, Matrix<double> a, Cutoff cutoff, double scale, Factor out, bool leave_residual) {
  const Index d = out.d, height = std::min<Index>(d, d > 256 ? 64 : 32);
  Scratch scratch(team);
  const Matrix<double> panel = scratch.matrix<double>(height, d);
  const Elimination elimination(scratch, a, d);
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
    unpack(team, panel, {out.r + rank * d, true, false, rows, d}, scale);
    rank += rows;
    more = rank == last && rank < d;
    if (more || leave_residual)
      product(team, transposed(panel), panel.block(0, 0, rows, a.columns), a, {-1, 1, a.data}, Shape::kLower);
    team.barrier();
  }
  fill(team, {out.r + rank * d, true, false, d - rank, d}, 0);
}

inline void factor_batch(const Team& team, const Batch& x, Cutoff cutoff, Factor out) {
  Scratch scratch(team);
  const Source rows = unit_rows(team, scratch, x);
  cholesky(team, multiply<double>(team, scratch, rows.flipped(), rows, Shape::kLower), cutoff, 1, out, false);
}

inline void checked_cholesky(const Team& team, const Tensor& matrix, Cutoff cutoff, double limit, Factor out) {
  const Index d = out.d;
  double norm = 0;
  matrix.visit([&](const auto* data) { norm = safe_norm(data, d * d); });
  // Scaling by a power of four is exact for A and for R.
  const double root = std::isnormal(norm) ? std::ldexp(1.0, std::ilogb(norm) / 2) : 1;
  Source unit{matrix};
  unit.scale = 1 / root / root;
  Scratch scratch(team);
  const Matrix<double> a = scratch.matrix<double>(d, d);
  double* skew = scratch.array<double>(team.size);
  pack(team, unit, d, d, a);
  Wide asymmetry = {};
  for (Index top = team.rank * kWide; top < a.rows; top += team.size * kWide)
    for (Index j = 0; j <= top; j += kWide) {
      alignas(64) double flipped[kWide * kWide];
      transpose_block(a[j] + top, a.stride, flipped, kWide);
      for (Index i = 0; i < kWide; i++) {
        const Wide lower = load(a[top + i] + j), half_gap = (load(flipped + i * kWide) - lower) * 0.5;
        asymmetry += half_gap * half_gap * (j < top ? 2.0 : 1.0);
        store(a[top + i] + j, lower + half_gap);
      }
    }
  skew[team.rank] = sum_lanes(asymmetry);
  team.barrier();
  cholesky(team, a, cutoff, root, out, true);
  double misfit = 0;
  for (int member = 0; member < team.size; member++) misfit += skew[member];
  for (Index i = 0; i < d; i++) misfit += 2 * dot(a[i], a[i], i) + a[i][i] * a[i][i];
  if (!(std::sqrt(misfit) <= limit * norm * unit.scale)) fill(team, {out.r, true, false, d, d}, std::nan(""));
}

}  // namespace bures

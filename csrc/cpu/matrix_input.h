// A caller's matrix on its way in: its symmetric part, and its factor by the rules of linalg/factor.py.
#pragma once
#include "cholesky.h"

namespace bures {

// As in bures_ops/tolerances.py, which explains each number.
struct RankRule {
  double level, margin, sure, plain_pivot, regraded, even, faintest, lift, skew, grade;
};

class MatrixInput {
 public:
  const Index d;
  double scale = 0;           // the largest magnitude on the diagonal, which everything else here is relative to
  double norm = 0, skew = 0;  // Frobenius norms of A and of its skew part, once it has been packed

  explicit MatrixInput(const Tensor& matrix) : d(matrix.rows), matrix_(matrix) {
    for (Index j = 0; j < d; j++) scale = std::max(scale, std::abs(diagonal_entry(matrix, j)));
    // With no diagonal, whatever else A holds must still show.
    if (!(shrink_ = reciprocal_or_zero(scale))) {
      matrix.visit([&](const auto* data) { scale = safe_norm(data, d * d); });
      shrink_ = reciprocal_or_zero(scale);
    }
  }

  double variance(Index j) const { return diagonal_entry(matrix_, j) * shrink_; }

  // The symmetric part into the blocks of `a` on and above the diagonal, with rows and columns times `weights`.
  void pack(const Team& team, Matrix<double> a, const double* weights = nullptr) {
    Scratch scratch(team);
    double* sums = scratch.array<double>(2 * team.size);
    Wide squares = {}, gaps = {};
    matrix_.visit([&](const auto* data) {
      auto read = [&](Index top, Index left, Wide(&block)[kWide]) __attribute__((always_inline)) {
        const Index count = std::clamp<Index>(d - left, 0, kWide);
#pragma GCC unroll 8
        for (Index i = 0; i < kWide; i++)
          block[i] = top + i < d && count ? load_wide(data + (top + i) * d + left, count) * shrink_ : Wide{};
      };
      // Tiles, so that the columns' cache lines are used whole.
      constexpr Index tile = 32;
      for (Index band = team.rank * tile; band < a.rows; band += team.size * tile)
        for (Index left = band; left < a.columns; left += kWide)
          for (Index top = band; top < std::min(band + tile, round_up(left + 1, kPad<double>)); top += kWide) {
            Wide block[kWide], twin[kWide];
            read(top, left, block), read(left, top, twin);
            transpose_registers<double>(twin);
            const double times = top / kPad<double> == left / kPad<double> ? 1 : 2;
#pragma GCC unroll 8
            for (Index i = 0; i < kWide; i++) {
              const Wide gap = (twin[i] - block[i]) * 0.5, mean = (twin[i] + block[i]) * 0.5;
              gaps += gap * gap * times, squares += mean * mean * times;
              store(a[top + i] + left, weights ? mean * weights[top + i] * load(weights + left) : mean);
            }
          }
    });
    sums[2 * team.rank] = sum_lanes(squares), sums[2 * team.rank + 1] = sum_lanes(gaps);
    team.barrier();
    norm = skew = 0;
    for (int member = 0; member < team.size; member++) norm += sums[2 * member], skew += sums[2 * member + 1];
    norm = std::sqrt(norm + skew), skew = std::sqrt(skew);
  }

  // The factor of A / scale, times `gain`. With a `lift`, pivots and `cutoff` refer to about unit diagonal.
  Findings factor(const Team& team, Cutoff cutoff, double lift, double gain, Factor out) {
    Scratch scratch(team);
    const Matrix<double> a = scratch.matrix<double>(d, d);
    double *sizes = scratch.array<double>(2 * a.rows), *weights = sizes + a.rows;
    if (team.leads()) {
      for (Index j = 0; j < a.rows; j++) sizes[j] = lift && j < d ? std::abs(variance(j)) + lift : 1;
      for (Index j = 0; j < a.rows; j += kWide) {
        const Wide size = root_of(load(sizes + j));
        store(weights + j, 1 / size), store(sizes + j, size * gain);
      }
    }
    team.barrier();
    pack(team, a, weights);
    return cholesky(team, a, cutoff, out, sizes);
  }

  // Whether the live variables stay definite when their variances are lowered by a share.
  bool is_definite(const Team& team, const RankRule& rule, double margin) {
    Scratch scratch(team);
    const Matrix<double> a = scratch.matrix<double>(d, d);
    double* weights = scratch.array<double>(a.rows);
    int32_t* pivots = scratch.array<int32_t>(d);
    for (Index j = 0; team.leads() && j < a.rows; j++) weights[j] = j < d && variance(j) > rule.faintest;
    team.barrier();
    pack(team, a, weights);
    for (Index j = 0; team.leads() && j < d; j++) a[j][j] = weights[j] ? a[j][j] * (1 - margin) : 1;
    team.barrier();
    // The factor clamps an entry that is too large for its pivot, which leaves a remainder of rounding and not below 0.
    return cholesky(team, a, {rule.regraded, 0}, {nullptr, pivots, d}).rank == d;
  }

  bool fits(const Findings& found, double gain, double limit) const {
    return std::hypot(std::sqrt(found.misfit) / (gain * gain), skew) <= limit * norm && norm < 1e150;
  }

  // Whether the live variables need no grading.
  bool is_even(const RankRule& rule) const {
    for (Index j = 0; j < d; j++)
      if (!(variance(j) * rule.even >= 1 || std::abs(variance(j)) <= rule.faintest)) return false;
    return true;
  }

  // `factor` for a matrix whose rank is plain to see. For any other the rank is -1.
  Findings plain_factor(const Team& team, const RankRule& rule, double gain, Factor out) {
    Index live = 0;
    for (Index j = 0; j < d; j++) live += variance(j) > rule.faintest;
    Findings found{};
    auto verdict = [&](bool is_plain) {
      if (!is_plain || !live || !fits(found, gain, rule.skew)) found.rank = -1;
      return found;
    };
    if (is_even(rule)) {
      found = factor(team, {rule.level, rule.faintest / rule.lift}, rule.lift, gain, out);
      if (found.rank == live) return verdict(found.least_pivot > rule.plain_pivot || is_definite(team, rule, rule.sure));
      if (found.least_left < rule.margin / 2 || !is_definite(team, rule, rule.margin)) return verdict(found.rank < live);
    } else if (live < d || !is_definite(team, rule, rule.sure)) {
      return verdict(false);
    }
    found = factor(team, {rule.regraded, rule.faintest}, 0, gain, out);
    return verdict(found.rank == live);
  }

 private:
  const Tensor matrix_;
  double shrink_ = 0;
};

inline void checked_cholesky(const Team& team, const Tensor& matrix, Cutoff cutoff, double lift, double limit,
                             Factor out) {
  MatrixInput input(matrix);
  const bool fits = input.fits(input.factor(team, cutoff, lift, 1, out), 1, limit);
  const double scale = fits ? std::sqrt(input.scale) : std::nan("");
  const Range mine = team.share(out.d * out.d);
  for (Index i = mine.begin; i < mine.end; i++) out.r[i] *= scale;
}

}  // namespace bures

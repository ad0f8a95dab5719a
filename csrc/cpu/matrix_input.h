// A caller's matrix on its way in: its symmetric part, and its factor by the rules of linalg/factor.py.
#pragma once
#include "cholesky.h"
#include "cut.h"

namespace bures {

// As in bures_ops/tolerances.py, which explains each number.
struct RankRule {
  double level, margin, sure, plain_pivot, regraded, even, faintest, lift, skew, grade;
  double negative, sign_floor, stray, range_noise, least_variance;
};

inline void truncate(const Team& team, Factor factor, Index rank) {
  if (team.leads()) std::fill(factor.pivots + rank, factor.pivots + factor.d, -1);
  fill(team, {factor.r + rank * factor.d, true, false, factor.d - rank, factor.d}, 0);
  team.barrier();
}

// Factors R^T R again, largest pivot first. R stays as it is if that finds another rank.
inline void regrade(const Team& team, const RankRule& rule, Factor factor, Index rank) {
  const Index d = factor.d;
  Scratch scratch(team);
  const Source r{factor.rows(rank)};
  const Factor graded{scratch.array<double>(d * d), scratch.array<int32_t>(d), d};
  const Matrix<double> rebuilt = multiply<double>(team, scratch, r.flipped(), r, Shape::kUpper);
  if (cholesky(team, rebuilt, {rule.regraded, rule.faintest}, graded).rank != rank) return;
  const Range mine = team.share(rank);
  std::copy(graded.r + mine.begin * d, graded.r + mine.end * d, factor.r + mine.begin * d);
  std::copy(graded.pivots + mine.begin, graded.pivots + mine.end, factor.pivots + mine.begin);
}

class MatrixInput {
 public:
  const Index d;
  double scale = 0;           // the largest magnitude on the diagonal, which everything else here is relative to
  double norm = 0, skew = 0;  // Frobenius norms of A and of its skew part, once it has been packed
  bool is_reduced = false;    // whether the room that it was given holds its reduced form
  // What its factor showed: that its live variables are definite, or that it is not even semi-definite.
  bool is_whole = false, is_indefinite = false;
  // Set where dead variables were left out. Those that remain are then seldom independent.
  bool had_dead = false;

  explicit MatrixInput(const Tensor& matrix, double* room = nullptr) : d(matrix.rows), matrix_(matrix), room_(room) {
    for (Index j = 0; j < d; j++) scale = std::max(scale, std::abs(diagonal_entry(matrix, j)));
    // With no diagonal, whatever else A holds must still show.
    if (!(shrink_ = reciprocal_or_zero(scale))) {
      matrix.visit([&](const auto* data) { scale = safe_norm(data, d * matrix.columns); });
      shrink_ = reciprocal_or_zero(scale);
    }
  }

  double variance(Index j) const { return diagonal_entry(matrix_, j) * shrink_; }

  double trace() const {
    double sum = 0;
    for (Index j = 0; j < d; j++) sum += variance(j);
    return sum;
  }

  // Among those above `faintest`.
  double least_variance(double faintest = -INFINITY) const {
    double least = 1;
    for (Index j = 0; j < d; j++) least = variance(j) > faintest ? std::min(least, variance(j)) : least;
    return least;
  }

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
          block[i] =
              top + i < d && count ? load_wide(data + (top + i) * matrix_.columns + left, count) * shrink_ : Wide{};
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

  // Brings A to reduced form in its room, once. False if it cannot be near a covariance.
  bool reduce(const Team& team, const RankRule& rule) {
    if (is_reduced) return true;
    Scratch scratch(team);
    const Matrix<double> a = scratch.matrix<double>(d, d);
    pack(team, a);
    if (!(skew <= rule.skew * norm && norm <= d + 1 && norm > 0)) return false;
    bures::reduce(team, a, reduced());
    return is_reduced = true;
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
    if (has_singular_corner_ && margin >= rule.margin) return false;
    if (margin == tested_margin_) return was_definite_;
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
    tested_margin_ = margin;
    return was_definite_ = cholesky(team, a, {rule.regraded, 0}, {nullptr, pivots, d}).rank == d;
  }

  // Whether its first variables alone are singular, which is a cheap sign of a low rank.
  bool begins_singular(const Team& team, const RankRule& rule) {
    Tensor corner = matrix_;
    corner.rows = d * 2 / 5;
    return has_singular_corner_ = d >= kSmallestCornered && !MatrixInput(corner).is_definite(team, rule, rule.margin);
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

  // `factor` at the rank that A has. That is -1 if A is not a covariance, or may have a ridge that only a count of
  // its eigenvalues could tell from noise. A singular matrix's factor still has to be graded.
  Findings ranked_factor(const Team& team, const RankRule& rule, double gain, Factor out) {
    Index live = 0;
    for (Index j = 0; j < d; j++) live += variance(j) > rule.faintest;
    Findings found{-1, live, 0, 0, 0};
    if (!live) return found;
    const bool even = is_even(rule), takes_singular = least_variance(rule.faintest) >= rule.least_variance;
    if (live < d && !takes_singular) return found;
    if (even || live < d || had_dead || !is_definite(team, rule, rule.sure)) {
      found = factor(team, {rule.level, rule.faintest / rule.lift}, rule.lift, gain, out);
      if (!fits(found, gain, rule.skew)) return is_indefinite = takes_singular, refused();
      // A variable that is no pivot, and that the pivots explain to within the margin, settles it.
      const bool is_settled = found.rank < live && found.least_left < rule.margin / 2;
      const bool is_plain = found.rank == live && found.least_pivot > rule.plain_pivot;
      if (is_settled || !(is_plain || is_definite(team, rule, rule.sure))) {
        if (!takes_singular || (!is_settled && is_definite(team, rule, rule.margin))) return refused();
        if (found.rank < live) return found;
        const double* last = out.r + --found.rank * d;
        found.misfit += std::pow(dot(last, last, d), 2);
        team.barrier();
        return truncate(team, out, found.rank), found;
      }
      if (even && found.rank == live) return is_whole = true, found;
    }
    found = factor(team, {rule.regraded, rule.faintest}, 0, gain, out);
    is_whole = found.rank == live && fits(found, gain, rule.skew);
    return is_whole ? found : refused();
  }

  // Makes the rows of that factor fall in size.
  void grade(const Team& team, const RankRule& rule, double gain, Factor factor, Index rank) const {
    if (is_whole || is_even(rule)) return;
    if (!is_indefinite) regrade(team, rule, factor, rank);
    // Rounding in a large dependent variable would tie it to small ones, and tilt the range towards them.
    Scratch scratch(team);
    double* noise = scratch.array<double>(d);
    for (Index j = 0; team.leads() && j < d; j++) noise[j] = rule.stray * gain * std::sqrt(std::abs(variance(j)));
    for (Index i = 0; team.leads() && i < rank; i++) noise[std::max(factor.pivots[i], 0)] = 0;
    team.barrier();
    for (Index i = team.rank; i < rank; i += team.size)
      for_wides(d, [&, row = factor.r + i * d](Index j, auto n) {
        const Wide entry = load_wide(row + j, n);
        store_wide(row + j, larger(entry, -entry) < load_wide(noise + j, n) ? Wide{} : entry, n);
      });
  }

  // Once it is reduced: whether it is plainly near a semi-definite matrix.
  bool is_near(const RankRule& rule) const { return Counts(reduced()).has_negatives_within(rule.negative * norm); }

  // The graded factor of the nearest semi-definite matrix, if that is near.
  Findings nearest_factor(const Team& team, const RankRule& rule, double gain, Factor out) {
    Scratch scratch(team);
    if (!room_)
      return MatrixInput(matrix_, scratch.array<double>(Reduced::doubles(d))).nearest_factor(team, rule, gain, out);
    if (!reduce(team, rule) || !is_near(rule)) return refused();
    const Reduced t = reduced();
    const Matrix<double> a = scratch.matrix<double>(d, d);
    double* gains = scratch.array<double>(d);
    if (team.leads()) std::fill_n(gains, d, gain);
    const Rule no_roots{1, {0}, {0}};
    Cut(t, norm, {0, rule.sign_floor * norm}, no_roots, kDouble).power(team, 2, a);
    change_basis(team, t, a, Basis::kOriginal);
    const Findings found = cholesky(team, a, {rule.level, rule.sign_floor}, out, gains);
    return found.rank < d ? found : refused();
  }

 private:
  // From this size on, a look at a corner costs little beside the work that it may spare.
  static constexpr int kSmallestCornered = 64;

  Reduced reduced() const { return Reduced::in(room_, d, kRootBandedFrom); }
  static Findings refused() { return {-1, 0, 0, 0, 0}; }

  const Tensor matrix_;
  double* const room_;
  double shrink_ = 0, tested_margin_ = -1;
  bool was_definite_ = false, has_singular_corner_ = false;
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

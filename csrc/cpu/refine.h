// A factor of float64 rows X whose covariance has too few digits for its last pivots.
// With R the rows that can be trusted, E = X (I - R^+ R) is what they leave of the other columns. It is small, so its
// own covariance has the digits that were missing, and its factor gives the next rows.
#pragma once
#include "job.h"
#include "solve.h"

namespace bures {

class Refinement {
 public:
  // Pivots are trusted down to a `share` of their variances. Below a share `noise` of its terms, E is rounding.
  Refinement(const Team& team, const Batch& x, Factor factor, double share, double noise)
      : team_(team),
        factor_(factor),
        d_(factor.d),
        share_(share),
        noise_(noise),
        scratch_(team),
        rows_(unit_rows(team, scratch_, x)),
        variances_(scratch_.array<double>(2 * d_)),
        floors_(variances_ + d_),
        others_(scratch_.array<Index>(d_)) {}

  // False if a few rounds do not reach the end of the rank.
  bool run(Cutoff cutoff) {
    const Range mine = team_.share(d_);
    for (Index j = mine.begin; j < mine.end; j++) {
      variances_[j] = 0;
      for (Index i = 0; i < d_; i++) variances_[j] += factor_.r[i * d_ + j] * factor_.r[i * d_ + j];
      floors_[j] = share_ * variances_[j];
    }
    team_.barrier();
    rank_ = trusted_rows(factor_);
    team_.barrier();
    truncate(team_, factor_, rank_);
    for (int round = 0; round < kRounds && rank_ > 0; round++)
      if (rank_ == d_ || extend(cutoff)) return true;
    return false;
  }

 private:
  static constexpr int kRounds = 5;

  Index trusted_rows(Factor part) const {
    Index i = 0;
    for (const Index rank = part.rank(); i < rank; i++)
      if (!(std::pow(part.pivot(i), 2) > floors_[part.pivots[i]])) break;
    return i;
  }

  // Adds rows to R. True if they are the last.
  bool extend(Cutoff cutoff) {
    const Index k = rank_, m = d_ - k;
    Scratch scratch(team_);
    auto times = [&](const Source& a, const Source& b, Shape shape = Shape::kFull) {
      return multiply<double>(team_, scratch, a, b, shape).block(0, 0, a.height(), b.width());
    };
    const Matrix<double> given = scratch.matrix<double>(k, m).block(0, 0, k, m);
    const Matrix<double> identity = scratch.matrix<double>(k, k).block(0, 0, k, k);
    if (team_.leads()) {
      std::iota(others_, others_ + d_, 0);
      for (Index i = 0; i < k; i++) others_[factor_.pivots[i]] = -1;
      std::fill(std::remove(others_, others_ + d_, -1), others_ + d_, 0);
      for (Index i = 0; i < k; i++) {
        for (Index j = 0; j < m; j++) given[i][j] = -factor_.r[i * d_ + others_[j]];
        std::fill_n(identity[i], k, 0.0), identity[i][i] = 1;
      }
    }
    const Source inverse{{scratch.array<double>(d_ * k), true, false, d_, k}};
    const Matrix<double> z{scratch.array<double>(d_ * m), d_, m, m};
    solve(team_, factor_, source_of(identity), k, static_cast<double*>(inverse.data));
    solve(team_, factor_, source_of(given), m, z.data);
    for (Index j = 0; team_.leads() && j < m; j++) z[others_[j]][j] = 1;
    team_.barrier();
    // The covariance's rounding leaves a part of E along the trusted rows, which goes back to them.
    const Source e = source_of(times(rows_, source_of(z)));
    const Matrix<double> along = times(inverse.flipped(), source_of(times(rows_.flipped(), e)));
    const Matrix<double> lost = times(source_of(along).flipped(), source_of(along), Shape::kUpper);
    const Matrix<double> left = multiply<double>(team_, scratch, e.flipped(), e, Shape::kUpper);
    const Factor part{scratch.array<double>(m * m), scratch.array<int32_t>(m), m};
    for (Index j = 0; team_.leads() && j < m; j++) {
      double terms = 0;
      for (Index i = 0; i < d_; i++) terms += z[i][j] * z[i][j] * variances_[i];
      for (Index i = 0; i < k; i++) factor_.r[i * d_ + others_[j]] += along[i][j];
      floors_[j] = std::max({noise_ * terms, cutoff.largest, share_ * left[j][j]});
      left[j][j] -= lost[j][j];
      if (left[j][j] <= floors_[j]) left[j][j] = 0;
      for (Index i = 0; i < j; i++) left[j][i] = left[i][j] = left[i][i] && left[j][j] ? left[i][j] - lost[i][j] : 0;
    }
    team_.barrier();
    const Index live = cholesky(team_, left, {cutoff.own, 0}, part).live, count = trusted_rows(part);
    for (Index i = team_.rank; i < count; i += team_.size) {
      factor_.pivots[k + i] = others_[part.pivots[i]];
      for (Index j = 0; j < m; j++) factor_.r[(k + i) * d_ + others_[j]] = part.r[i * m + j];
    }
    rank_ += count;
    return count == live;
  }

  const Team& team_;
  const Factor factor_;
  const Index d_;
  const double share_, noise_;
  Scratch scratch_;
  const Source rows_;
  double *const variances_, *const floors_;  // the second holds the least square of a trusted pivot
  Index* const others_;                      // the columns that are no pivots
  Index rank_ = 0;
};

}  // namespace bures

// Measures, on random columns, what the reduced form T of M^T M has lost to rounding.
#pragma once
#include "cross.h"
#include "noise.h"
#include "powers.h"

namespace bures {

// Some columns of Z become those of Y = (T + s)^-1 Z, with a shift s for each. Gives their Y^T T Y and Y^T Y.
template <int Width>
std::pair<Wide, Wide> solve_in_lanes(const Terms& terms, Index first, Matrix<double> y, Matrix<double> steps) {
  const Index k = terms.t.k;
  Pivots<Width> chain;
  Wide along = {}, squares = {};
  for (Index i = 0; i < k; i++)
    terms.factor(chain, i, first, [&, x = load(y[i] + first)](int j, Wide entry) {
      if (j == 0) return along += x * x * entry, store(y[i] + first, x * entry);
      store(steps[i * Width + j - 1] + first, entry);
      if (i + j < k) store(y[i + j] + first, load(y[i + j] + first) + entry * x);
    });
  for (Index i = k; i-- > 0;) {
    Wide x = load(y[i] + first);
    for (int j = 1; j <= Width && i + j < k; j++) x += load(steps[i * Width + j - 1] + first) * load(y[i + j] + first);
    store(y[i] + first, x), squares += x * x;
  }
  return {along - terms.shifts(first) * squares, squares};
}

// What T and M each say of random columns Y = (T + s)^-1 Z, in O(k^2) operations.
class Sampler {
 public:
  static constexpr Index kCount = 16;
  struct Samples {
    double by_t[kCount], by_m[kCount], squares[kCount];  // Y^T T Y, the same from M, and Y^T Y
  };

  // Column n has the shift least * e^(n spacing), as a share of `top`.
  Sampler(const Reduced& t, double top, const Cross& cross, double least, double spacing)
      : t_(t), top_(top), cross_(cross) {
    for (Index n = 0; n < kCount; n++) shifts_.nodes[n] = least * std::exp(n * spacing);
  }

  double shift(Index n) const { return shifts_.nodes[n] * top_; }

  Samples draw(const Team& team) {
    Scratch scratch(team);
    const Index k = t_.k;
    const Matrix<double> y = noise_.matrix(team, scratch, k, kCount);
    const Matrix<double> steps = scratch.matrix<double>(k * t_.width, kCount);
    Samples* shared = scratch.array<Samples>(1);
    const Range mine = team.share(kCount, kPad<double>);
    for (Index n = mine.begin; n < mine.end; n += kWide) {
      const auto [form, square] =
          t_.with_width([&](auto width) { return solve_in_lanes<width>({t_, top_, shifts_, true}, n, y, steps); });
      store(shared->by_t + n, form), store(shared->squares + n, square), store(shared->by_m + n, Wide{});
    }
    const Matrix<double> own = y.block(0, mine.begin, y.rows, mine.size());
    if (mine.size()) team.guarded([&] { reflect_columns(team.alone(), t_, own, Basis::kOriginal); });
    team.barrier();
    const Source vectors = source_of(y.block(0, 0, k, kCount)), m = source_of(cross_.m.block(0, 0, cross_.p, k));
    const Matrix<double> images =
        cross_.times ? cross_.times(team, scratch, vectors) : multiply<double>(team, scratch, m, vectors);
    Samples found = *shared;
    for (Index i = 0; i < cross_.p; i++)
      for (Index n = 0; n < kCount; n++) found.by_m[n] += images[i][n] * images[i][n];
    return found;
  }

 private:
  const Reduced t_;
  const double top_;
  const Cross& cross_;
  Rule shifts_{kCount, std::vector<double>(kCount), {}};
  Noise noise_;
};

// Measures the error of Tr T^(1/2). A change E of T changes that trace by 1 / pi times the integral over log s of
// s^(3/2) Tr (T + s)^-1 E (T + s)^-1, from the `least` s on. Each column samples a term, since M has no E.
inline bool is_trace_within(const Team& team, const Reduced& t, double top, const Cross& cross, double least,
                            double allowed, double odds) {
  constexpr int kMostDraws = 8;
  const double spacing = -std::log(least) / (Sampler::kCount - 1);
  Sampler sampler(t, top, cross, least, spacing);
  double gaps[Sampler::kCount] = {};
  for (int draws = 1; draws <= kMostDraws; draws++) {
    const Sampler::Samples found = sampler.draw(team);
    double error = 0;  // no term is taken to cancel another
    for (Index n = 0; n < Sampler::kCount; n++) {
      const double s = sampler.shift(n), gap = found.by_t[n] - found.by_m[n];
      if (!(std::abs(gap) < 0.1 * s * found.squares[n])) return false;  // E is no small change
      error += s * std::sqrt(s) * std::abs(gaps[n] += gap) * spacing / std::acos(-1.0) / draws;
    }
    // Where one direction holds the error, n draws all fall short of it by a factor f about once in f^n times.
    if (error * std::pow(odds, 1.0 / draws) <= allowed) return true;
    // Chance more often makes it look too large, which the remaining draws would lessen only by so much.
    if (!(error * std::pow(odds, 1.0 / kMostDraws) * std::sqrt(double(draws) / kMostDraws) < allowed)) return false;
  }
  return false;
}

// About twice a bound on the sum of the `count` singular values whose squares T has lost in its rounding.
// With s just above that, s Y is Z in their directions and nearly zero in the others.
inline double lost_singular_values(const Team& team, const Reduced& t, double top, const Cross& cross, Index count) {
  Sampler sampler(t, top, cross, rung(kRoundingRung - 2), 0);
  const Sampler::Samples found = sampler.draw(team);
  const double squares = std::accumulate(found.by_m, found.by_m + Sampler::kCount, 0.0) / Sampler::kCount;
  return 2 * sampler.shift(0) * std::sqrt(count * squares);
}

}  // namespace bures

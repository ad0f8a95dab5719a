// The nuclear norm of M as Tr T^(1/2), for T the reduced form of M^T M, and whether rounding has left it enough digits.
// Roots magnify the noise in small eigenvalues. The worst case is assumed first, and then the noise is measured.
#pragma once
#include "noise.h"
#include "powers.h"

namespace bures {

// As in bures_ops/tolerances.py, which explains each number.
struct Aim {
  double value_error, root_error, near, floor, last_span, rough_span, is_double;
  double noise, graded_error, graded_span, small, least_pivot, cancellation;
  double residual_below, residual_error, rotated_span, root_bound_span;
  double narrow_noise, narrow_sums, probe_margin, basis_span;

  // The error that is allowed in a distance which is this share of its traces.
  double allowed(double share, bool bounds_root = true) const {
    if (near == 0) return value_error;
    share = std::max(share, near / 2);
    return std::min({value_error, bounds_root ? 2 * root_error * std::sqrt(share) : 1, small * share});
  }

  // The gradient of a small distance is a small difference, whose terms need more digits than float32's.
  Accuracy accuracy(double share) const { return is_double || (near > 0 && !(share > small)) ? kDouble : kSingle; }
};

// The rung of a ratio of singular values.
inline int rung_of(double span) { return -std::ilogb(span); }
// The same for a ratio of eigenvalues, within the ladder.
inline int rung_of_share(double share) { return std::clamp(rung_of(share) / 2, 1, kRungs); }

// The p x k top left of `m`, with p >= k and a norm of at most about 1.
struct Cross {
  Matrix<double> m;
  Index p, k, rank;
  double weight = 1, added = 0;  // the second is a singular value that is no part of the distance
  double log_determinant = std::nan("");
  bool is_graded = true;  // if so, small entries of P may need digits of their own
  // If one round resolves every singular value, M^T M is left here as a Spectrum and P is not made.
  double* spectrum = nullptr;
  // Where given, these make M^T M, M times a few columns, and M only if P is needed after all.
  std::function<void(const Team&, Matrix<double>)> gram = nullptr;
  std::function<Matrix<double>(const Team&, Scratch&, const Source&)> times = nullptr;
  std::function<Matrix<double>(const Team&, Scratch&)> form = nullptr;

  // The distance as a share of its traces.
  double share(double nuclear) const { return 1 - weight * (nuclear - added); }
};

// Pivoted factors grade M, which usually keeps even its least eigenvalues to many digits. The determinant is their
// product, and shows how many. NaN where it is not known.
inline double determinant_error(const Reduced& t, const Cross& cross) {
  return std::isnan(cross.log_determinant) ? cross.log_determinant
                                           : std::abs(log_determinant(t) - 2 * cross.log_determinant) + 1e-12;
}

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
                            double allowed) {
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
    // Chance mostly makes the error look too large, so a near miss is sampled again.
    if (!(error > allowed && error * std::sqrt(draws) < allowed * std::sqrt(kMostDraws))) return error <= allowed;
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

struct Trace {
  double value;    // NaN if it may be less accurate than the aim asks
  double allowed;  // the error that the aim allows it
};

inline Trace trusted_trace(const Team& team, const Reduced& t, Census& census, const Cross& cross, const Aim& aim) {
  const Index null = cross.k - cross.rank;
  auto down_to = [&](int depth) {
    const double trace = trace_of_root(t, census.top, rule_down_to(depth, kDouble));
    const bool bounds_root = null > 0 || depth <= rung_of_share(aim.root_bound_span);
    return Trace{trace, aim.allowed(cross.share(trace), bounds_root) / cross.weight};
  };
  // With each singular value off by up to `most`. Errors take either sign, but what is unresolved is left out.
  auto passes = [&](Trace trace, int depth, double most) {
    // For two more rungs a rule misses only a 500th of its last rung's root.
    const int seen = std::max(depth, std::min(depth + 2, kRoundingRung - 1));
    double squares = 0;
    for (int j = 1; j <= seen; j++) {
      const Index count = census.below(j - 1) - census.below(j) + (j == depth ? 64 * null : 0);
      squares += count * std::min(aim.noise * aim.noise / 4 / rung(j), most * most);
    }
    auto beyond = [&](int j) { return std::max<Index>(census.below(j) - null, 0); };
    const double doubt = std::sqrt(squares) + (beyond(depth) - beyond(seen)) * std::sqrt(rung(depth)) / 500 +
                         beyond(seen) * std::sqrt(std::max(rung(depth) / 400, aim.noise / 4));
    return doubt * std::sqrt(census.top) + aim.noise * trace.value <= trace.allowed;
  };
  const int above_rounding = census.safe_depth(census.depth(null, kRoundingRung - 1));
  Trace trace = down_to(above_rounding);
  if (passes(trace, above_rounding, 1)) return trace;
  // A rule misses under a fortieth of its rung's root in each singular value below that, which is negligible here.
  const int negligible = std::clamp(rung_of(trace.allowed / cross.k / std::sqrt(census.top)), above_rounding, kRungs + 1);
  const int depth = census.depth(null, negligible - 1);
  if (t.reflectors.data && depth <= kRungs && census.safe_depth(depth) == depth) {
    if (depth != above_rounding) trace = down_to(depth);
    const double error = determinant_error(t, cross);
    if (error < 0.1 && passes(trace, depth, 4 * error * std::sqrt(rung(depth)))) return trace;
    // A rule goes on to magnify the noise in a null direction well below its rung.
    const double least = rung(depth) / (census.below(depth) > 0 ? 4096 : 16);
    if (is_trace_within(team, t, census.top, cross, least, trace.allowed / aim.probe_margin)) return trace;
  }
  // Repeated rows, or different dead variables on the two sides, leave more zeros than the rank says.
  const Index lost = census.below(kRoundingRung - 1);
  if (t.reflectors.data && lost > null && lost_singular_values(team, t, census.top, cross, lost) <= trace.allowed / 4) {
    Cross lower = cross;
    lower.rank = cross.k - lost;
    return trusted_trace(team, t, census, lower, aim);
  }
  return {std::nan(""), trace.allowed};
}

}  // namespace bures

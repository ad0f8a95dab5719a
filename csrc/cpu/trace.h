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

// Measures the error of Tr T^(1/2) in O(k^2) operations. A change E of T changes that trace by 1 / pi times the
// integral over log s of s^(3/2) Tr (T + s)^-1 E (T + s)^-1. A random Y samples each term: M gives Y^T T Y with no E.
class TraceProbe {
 public:
  // A rule goes on to magnify the noise in a null direction well below its rung.
  TraceProbe(const Reduced& t, double top, int depth, const Cross& cross) : t_(t), top_(top), cross_(cross) {
    const double least = rung(depth) / (cross.rank < t.k ? 4096 : 16);
    spacing_ = -std::log(least) / (kCount - 1);
    for (Index n = 0; n < kCount; n++) shifts_.nodes[n] = least * std::exp(n * spacing_);
  }

  // Chance mostly makes the error look too large, so a near miss is sampled again.
  bool is_within(const Team& team, double allowed) {
    for (int samples = 1; samples <= kMostSamples; samples++) {
      const double error = sample(team) / samples;
      if (!(error > allowed && error * std::sqrt(samples) < allowed * std::sqrt(kMostSamples))) return error <= allowed;
    }
    return false;
  }

 private:
  static constexpr Index kCount = 16, kMostSamples = 8;

  // The sum of the samples so far. No term is taken to cancel another.
  double sample(const Team& team) {
    Scratch scratch(team);
    const Index k = t_.k;
    const Matrix<double> y = noise_.matrix(team, scratch, k, kCount);
    const Matrix<double> steps = scratch.matrix<double>(k * t_.width, kCount);
    double *forms = scratch.array<double>(2 * kCount), *squares = forms + kCount;
    const Range mine = team.share(kCount, kPad<double>);
    for (Index n = mine.begin; n < mine.end; n += kWide) {
      const auto [form, square] =
          t_.with_width([&](auto width) { return solve_in_lanes<width>({t_, top_, shifts_, true}, n, y, steps); });
      store(forms + n, form), store(squares + n, square);
    }
    const Matrix<double> own = y.block(0, mine.begin, y.rows, mine.size());
    if (mine.size()) team.guarded([&] { reflect_columns(team.alone(), t_, own, Basis::kOriginal); });
    team.barrier();
    const Source vectors = source_of(y.block(0, 0, k, kCount)), m = source_of(cross_.m.block(0, 0, cross_.p, k));
    const Matrix<double> images =
        cross_.times ? cross_.times(team, scratch, vectors) : multiply<double>(team, scratch, m, vectors);
    double error = 0;
    for (Index n = 0; n < kCount; n++) {
      double gap = forms[n];
      for (Index i = 0; i < cross_.p; i++) gap -= images[i][n] * images[i][n];
      const double s = shifts_.nodes[n] * top_;
      if (!(std::abs(gap) < 0.1 * s * squares[n])) return INFINITY;  // E is no small change
      error += s * std::sqrt(s) * std::abs(gaps_[n] += gap);
    }
    return error * spacing_ / std::acos(-1.0);
  }

  const Reduced t_;
  const double top_;
  const Cross& cross_;
  Rule shifts_{kCount, std::vector<double>(kCount), {}};
  double spacing_, gaps_[kCount] = {};
  Noise noise_;
};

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
    double squares = 0;
    for (int j = 1; j <= depth; j++) {
      const Index count = census.below(j - 1) - census.below(j) + (j == depth ? 64 * null : 0);
      squares += count * std::min(aim.noise * aim.noise / 4 / rung(j), most * most);
    }
    const Index unresolved = std::max<Index>(census.below(depth) - null, 0);
    const double doubt = std::sqrt(squares) + unresolved * std::sqrt(std::max(rung(depth) / 400, aim.noise / 4));
    return doubt * std::sqrt(census.top) + aim.noise * trace.value <= trace.allowed;
  };
  const int above_rounding = census.safe_depth(census.depth(null, kRoundingRung - 1));
  Trace trace = down_to(above_rounding);
  if (passes(trace, above_rounding, 1)) return trace;
  const int depth = census.depth(null, kRungs);
  if (t.reflectors.data && depth <= kRungs && census.safe_depth(depth) == depth) {
    if (depth != above_rounding) trace = down_to(depth);
    const double error = determinant_error(t, cross);
    if (error < 0.1 && passes(trace, depth, 4 * error * std::sqrt(rung(depth)))) return trace;
    if (TraceProbe(t, census.top, depth, cross).is_within(team, trace.allowed / aim.probe_margin)) return trace;
  }
  return {std::nan(""), trace.allowed};
}

}  // namespace bures

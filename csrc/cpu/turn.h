// The nuclear norm of M and its polar factor P = M (M^T M)^(-1/2), by the rational functions of quadrature.h.
// M^T M holds singular values down to about 1e-8 of the largest. For more, a round ends with a rough P, whose
// singular values are closer together and whose polar factor is still M's, and the next round begins from that.
#pragma once
#include <functional>

#include "powers.h"

namespace bures {

// As in bures_ops/tolerances.py, which explains each number.
struct Aim {
  double value_error, root_error, near, floor, last_span, rough_span, is_double;
  double noise, graded_error, graded_span, small, least_pivot, cancellation, far;
  double residual_below, residual_error, rotated_span, root_bound_span;
  double narrow_noise, narrow_sums;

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
  double weight = 1;  // the distance is 1 - weight |M|_* of its traces
  double log_determinant = std::nan("");
  // If one round resolves every singular value, M^T M is left here as a Spectrum and P is not made.
  double* spectrum = nullptr;
  // Where given, M^T M comes from the first, and M from the second only if P is needed after all.
  std::function<void(const Team&, Matrix<double>)> gram = nullptr;
  std::function<Matrix<double>(const Team&, Scratch&)> form = nullptr;
};

// A definite matrix in reduced form, with the range of its eigenvalues. A depth of 0 says that there is none.
struct Spectrum {
  double &top, &depth;
  Reduced t;

  static constexpr Index kHead = 2;
  static constexpr Index doubles(Index k) { return kHead + Reduced::doubles(k); }
  static Spectrum in(double* memory, Index k) { return {memory[0], memory[1], Reduced::in(memory + kHead, k)}; }
};

// Pivoted factors grade M, which usually keeps even its least eigenvalues to many digits. The determinant is their
// product, and shows how many. NaN where it is not known.
inline double determinant_error(const Reduced& t, const Cross& cross) {
  return std::isnan(cross.log_determinant) ? cross.log_determinant
                                           : std::abs(log_determinant(t) - 2 * cross.log_determinant) + 1e-12;
}

struct Trace {
  double value;    // NaN if it may be less accurate than the aim asks
  double allowed;  // the error that the aim allows it
};

// Tr T^(1/2).
inline Trace trusted_trace(const Reduced& t, Census& census, const Cross& cross, const Aim& aim) {
  const Index null = cross.k - cross.rank;
  // Roots magnify the noise near zero, up to `most`. Errors take either sign, but what is unresolved is left out.
  auto within = [&](int depth, double most) {
    const double trace = trace_of_root(t, census.top, rule_down_to(depth, kDouble));
    double squares = 0;
    for (int j = 1; j <= depth; j++) {
      const Index count = census.below(j - 1) - census.below(j) + (j == depth ? 64 * null : 0);
      squares += count * std::min(aim.noise * aim.noise / 4 / rung(j), most * most);
    }
    const Index unresolved = std::max<Index>(census.below(depth) - null, 0);
    const double doubt = std::sqrt(squares) + unresolved * std::sqrt(std::max(rung(depth) / 400, aim.noise / 4));
    const bool bounds_root = null > 0 || depth <= rung_of_share(aim.root_bound_span);
    const double allowed = aim.allowed(1 - cross.weight * trace, bounds_root) / cross.weight;
    return Trace{doubt * std::sqrt(census.top) + aim.noise * trace <= allowed ? trace : std::nan(""), allowed};
  };
  const Trace trace = within(census.safe_depth(census.depth(null, kRoundingRung - 1)), 1);
  if (!std::isnan(trace.value) || std::isnan(cross.log_determinant)) return trace;
  const int depth = census.depth(0, kRungs);
  const double error = determinant_error(t, cross);
  return depth <= kRungs && error < 0.1 ? within(depth, 4 * error * std::sqrt(rung(depth))) : trace;
}

// `g` is room for X^T X.
inline void reduce_gram(const Team& team, Matrix<double> x, Index p, Matrix<double> g, const Reduced& t) {
  product(team, transposed(x), x.block(0, 0, p, x.columns), g, {}, Shape::kUpper);
  team.barrier();
  reduce(team, g, t);
}

// `x` or its transpose into the top left of `out`, as the flag of `out` says.
inline void unpack_oriented(const Team& team, Matrix<double> x, const Tensor& out) {
  if (!out.is_transposed) return unpack(team, x, out);
  Scratch scratch(team);
  const Matrix<double> flipped = scratch.matrix<double>(x.columns, x.rows);
  transpose(team, x, flipped);
  unpack(team, flipped, out);
}

inline double turn_in_rounds(const Team& team, const Cross& cross, const Aim& aim, const Tensor& out) {
  const Index k = cross.k, null = k - cross.rank;
  const int last_rung = rung_of(aim.last_span), graded_rung = rung_of(aim.graded_span);
  int rough_rung = rung_of(aim.rough_span);
  Scratch scratch(team);
  const Matrix<double> g = scratch.matrix<double>(k, k);
  if (cross.gram) cross.gram(team, g);  // first, so that its memory serves again
  const Spectrum spectrum =
      Spectrum::in(cross.spectrum ? cross.spectrum : scratch.array<double>(Spectrum::doubles(k)), k);
  const Reduced& t = spectrum.t;
  Matrix<double> m = cross.m, x = m, places[2] = {};
  double nuclear = std::nan(""), reached = 1, allowed = 0;  // the last as a share of the largest singular value
  auto multiply_by_g = [&](Blend<double> blend) {
    std::swap(places[0], places[1]);
    if (!places[0].data) places[0] = scratch.matrix<double>(cross.p, k);
    product(team, plain(x), g.block(0, 0, k, g.columns), places[0], blend);
    team.barrier();
    x = places[0];
  };
  auto overlap = [&] {
    double sum = 0;
    for (Index i = 0; i < cross.p; i++) sum += dot(x[i], m[i], k);
    return sum;
  };
  for (int round = 0;; round++) {
    const bool is_unformed = round == 0 && cross.gram;
    is_unformed ? reduce(team, g, t) : reduce_gram(team, x, cross.p, g, t);
    Census census(t);
    if (!(census.top > 1e-120) || !(census.top < 1e120)) {
      const double zero_or_nan = census.top < 1 ? 0 : std::nan("");
      team.barrier();  // P may lie where T does
      if (out.data) fill(team, out, zero_or_nan);
      return zero_or_nan;
    }
    if (round == 0) {
      const Trace trace = trusted_trace(t, census, cross, aim);
      nuclear = trace.value, allowed = trace.allowed / std::sqrt(census.top);
      if (!out.data && !std::isnan(nuclear)) return nuclear;
      // A turn costs a value only its square, so a value alone can take wider rounds.
      if (!out.data) rough_rung = std::max(rough_rung, rung_of(std::cbrt(std::pow(k * aim.noise, 2) / allowed)) - 1);
    }
    // A value that was in doubt is taken from P, and only the rough round's narrower span keeps that accurate.
    int span = round == 0 && std::isnan(nuclear) ? 0 : last_rung, needed = census.depth(null, last_rung);
    if (round == 0 && span && needed > span && census.depth(null, graded_rung) <= graded_rung &&
        determinant_error(t, cross) < aim.graded_error)
      span = needed = census.depth(null, graded_rung);
    if (cross.spectrum && round == 0 && needed <= span) {
      if (team.leads()) spectrum.top = census.top, spectrum.depth = needed;
      return nuclear;
    }
    if (is_unformed) x = m = cross.form(team, scratch);
    // A value alone has no use for singular values that all together are below its error.
    const double floor = !out.data              ? allowed / std::max<Index>(census.below(last_rung) - null, 1)
                         : !std::isnan(nuclear) ? aim.floor
                                                : std::min(aim.floor, aim.value_error / k);
    // Repeated rows leave more zeros than the rank says. They may lie far below all that is left to resolve.
    const int floor_rung = rung_of(floor / reached);
    const bool has_gap = round > 0 && floor_rung < kRoundingRung && census.below(floor_rung) == census.below(last_rung);
    const bool is_last = needed <= span || reached * std::sqrt(rung(span)) <= floor || has_gap || round == 15;
    // The last round goes no deeper than the floor, and than what it can resolve. More would only magnify rounding.
    if (const int deepest = std::clamp(floor_rung, 1, last_rung); is_last && (round > 0 || needed > span))
      needed = census.depth(census.below(deepest), deepest);
    const int depth = census.safe_depth(is_last ? needed : std::min(needed, rough_rung));
    const Accuracy accuracy = !is_last              ? kRough
                              : std::isnan(nuclear) ? kDouble
                                                    : aim.accuracy(1 - cross.weight * nuclear);
    original_power(team, t, census.top, rule_down_to(depth, accuracy), true, g);
    multiply_by_g({});
    reached *= std::sqrt(rung(depth));
    if (k > kBlockRows && team.all_interrupted()) return nuclear;
    if (!is_last) continue;
    if (std::isnan(nuclear)) {
      nuclear = overlap();
      // A deep round leaves P this far from orthogonal, and the overlap as far off. A Newton-Schulz step mends both.
      if (10 * aim.noise / std::sqrt(rung(depth)) > aim.allowed(1 - cross.weight * nuclear)) {
        product(team, transposed(x), x.block(0, 0, cross.p, x.columns), g, {}, Shape::kSymmetric);
        team.barrier();
        multiply_by_g({-0.5, 1.5, x.data});
        nuclear = overlap();
      }
    }
    if (out.data) unpack_oriented(team, x, out);
    return nuclear;
  }
}

// Below this many multiplications, a problem is quicker in one core's cache.
constexpr double kWorkForTeam = 1e6;

// |M|_*. P goes to `out` unless that is null.
inline double turn(const Team& team, const Cross& cross, const Aim& aim, const Tensor& out) {
  return team.narrowed(double(cross.p) * cross.k * cross.k < kWorkForTeam,
                       [&](const Team& workers) { return turn_in_rounds(workers, cross, aim, out); });
}

}  // namespace bures

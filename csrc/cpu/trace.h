// The nuclear norm of M as Tr T^(1/2), for T the reduced form of M^T M, and whether rounding has left it enough digits.
// Roots magnify the noise in small eigenvalues. The worst case is assumed first, and then the noise is measured.
#pragma once
#include "samples.h"

namespace bures {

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

// Whatever is computed from T rounds as much as its diagonal does. Where that alone can move the trace too far, as when
// T is not graded, a measurement would pass only by chance.
inline bool is_measurable(const Team& team, Reduced t, double top, int depth, Trace trace, const Aim& aim) {
  Scratch scratch(team);
  double* raised = scratch.matrix_each<double>(t.width + 1, t.k).data;
  for (Index i = 0; i < (t.width + 1) * t.k; i++) raised[i] = t.diagonals[i] * (i < t.k ? 1 + aim.measured_noise : 1);
  t.diagonals = raised;
  return trace_of_root(t, top, rule_down_to(depth, kDouble)) - trace.value <= trace.allowed;
}

inline Trace trusted_trace(const Team& team, const Reduced& t, Census& census, const Cross& cross, const Aim& aim) {
  const Index null = cross.k - cross.rank;
  auto down_to = [&](int depth) {
    const double trace = trace_of_root(t, census.top, rule_down_to(depth, kDouble));
    const bool bounds_root = null > 0 || cross.may_be_oblique || depth <= rung_of_share(aim.root_bound_span);
    return Trace{trace, aim.allowed(cross.share(trace), bounds_root) / cross.weight};
  };
  // Each eigenvalue near the largest adds to the noise in the others.
  const double noise = aim.noise * std::max(1.0, std::cbrt((cross.k - census.below(2)) / 8.0));
  // With each singular value off by up to `most`. Errors take either sign, but what is unresolved is left out.
  auto passes = [&](Trace trace, int depth, double most) {
    double squares = 0;
    for (int j = 1; j <= depth; j++) {
      // A rule's slope at zero is 24 times the root's at its rung.
      const Index count = census.below(j - 1) - census.below(j) + (j == depth ? 24 * 24 * null : 0);
      squares += count * std::min(noise * noise / 4 / rung(j), most * most);
    }
    const Index unresolved = std::max<Index>(census.below(depth) - null, 0);
    const double doubt = std::sqrt(squares) + unresolved * std::sqrt(std::max(rung(depth) / 400, noise / 4));
    return doubt * std::sqrt(census.top) + aim.noise * trace.value <= trace.allowed;
  };
  const int above_rounding = census.safe_depth(census.depth(null, kRoundingRung - 1));
  Trace trace = down_to(above_rounding);
  if (passes(trace, above_rounding, 1)) return trace;
  const int depth = census.depth(null, kRungs);
  if (t.reflectors.data && depth <= kRungs && census.safe_depth(depth) == depth) {
    if (depth != above_rounding) trace = down_to(depth);
    if (is_measurable(team, t, census.top, depth, trace, aim)) {
      const double error = determinant_error(t, cross);
      if (error < 0.1 && passes(trace, depth, aim.determinant_margin * error * std::sqrt(rung(depth)))) return trace;
      // A rule goes on to magnify the noise in a null direction well below its rung.
      const double least = rung(depth) / (null > 0 ? 4096 : 16);
      if (is_trace_within(team, t, census.top, cross, least, trace.allowed, aim.probe_odds)) return trace;
    }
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

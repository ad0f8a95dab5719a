// The nuclear norm of M and its polar factor P = M (M^T M)^(-1/2), by the rational functions of quadrature.h.
// M^T M holds singular values down to about 1e-8 of the largest. For more, a round ends with a rough P, whose
// singular values are closer together and whose polar factor is still M's, and the next round begins from that.
// Where only a few are left unresolved, faint.h takes those alone.
#pragma once
#include "faint.h"
#include "trace.h"

namespace bures {

// A definite matrix in reduced form, with the range of its eigenvalues. A depth of 0 says that there is none.
struct Spectrum {
  double &top, &depth;
  Reduced t;

  static constexpr Index kHead = 2;
  static constexpr Index doubles(Index k) { return kHead + Reduced::doubles(k); }
  static Spectrum in(double* memory, Index k) {
    return {memory[0], memory[1], Reduced::in(memory + kHead, k, kBandedFrom)};
  }
};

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

inline double turn(const Team& team, const Cross& cross, const Aim& aim, const Tensor& out);

// Ends the work on an X whose other directions are resolved. `null` of those that are left are known to be zero.
inline void turn_faint(const Team& team, Matrix<double> x, const Cross& cross, Index count, const Aim& aim) {
  auto polar = [&](Aim own, Index rank) {
    return [&, own, rank](Matrix<double> a, Index rows, Matrix<double> out) {
      turn(team, {a, rows, count, rank, 0}, own, {out.data, true, false, out.rows, out.stride});
      team.barrier();
    };
  };
  Aim orthonormal = aim;
  orthonormal.floor = 1e-30, orthonormal.last_span = aim.basis_span, orthonormal.is_double = true;
  turn_faint_directions(team, x, cross.p, cross.k, count, polar(orthonormal, count),
                        polar(aim, count - (cross.k - cross.rank)));
}

// Where no more than one direction in so many is faint, turning those is quicker than another round.
// A few spare ones make sure that random directions meet them all.
constexpr Index kFaintOneIn = 5, kSpareDirections = 4;

// Whether reflecting M's rows is quicker than forming the root. It is as many operations if M is square, and fewer if
// half are in float32. It also shares them out, where a small root is one thread's work.
inline bool is_turned_by_rows(const Cross& cross, bool is_narrow) {
  return !cross.is_graded && cross.k >= 128 && cross.p <= 2 * cross.k && (is_narrow || cross.k < 512);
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
  auto replace_x = [&](auto write) {
    std::swap(places[0], places[1]);
    if (!places[0].data) places[0] = scratch.matrix<double>(cross.p, k);
    write(places[0]);
    team.barrier();
    x = places[0];
  };
  auto multiply_by_g = [&](Blend<double> blend) {
    replace_x([&](Matrix<double> next) { product(team, plain(x), g.block(0, 0, k, g.columns), next, blend); });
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
      const Trace trace = trusted_trace(team, t, census, cross, aim);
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
    // Where this round could resolve all but a few directions, it does so in full, and only those go on.
    const int strong_rung = is_last || cross.is_graded ? 0 : census.safe_depth(rung_of(aim.rough_span));
    const Index faint = census.below(strong_rung), sought = round_up(faint + kSpareDirections, kPad<double>);
    const bool deflates = faint > null && kFaintOneIn * sought <= k;
    const int depth = deflates ? strong_rung : census.safe_depth(is_last ? needed : std::min(needed, rough_rung));
    const Accuracy accuracy = !is_last && !deflates ? kRough
                              : std::isnan(nuclear) ? kDouble
                                                    : aim.accuracy(cross.share(nuclear));
    const Terms terms{t, census.top, rule_down_to(depth, accuracy), true};
    if (const bool is_narrow = is_last && accuracy == kSingle; is_turned_by_rows(cross, is_narrow)) {
      replace_x([&](Matrix<double> next) {
        (is_narrow ? rows_times_power<float> : rows_times_power<double>)(team, terms, source_of(x), cross.p, next);
      });
    } else {
      original_power(team, t, census.top, terms.rule, true, g);
      multiply_by_g({});
    }
    reached *= std::sqrt(rung(depth));
    if (k > kBlockRows && team.all_interrupted()) return nuclear;
    if (deflates) {
      Aim rest = aim;
      rest.floor = floor / reached, rest.is_double = accuracy == kDouble;
      turn_faint(team, x, cross, sought, rest);
    } else if (!is_last) {
      continue;
    }
    if (std::isnan(nuclear)) {
      nuclear = overlap();
      // A deep round leaves P this far from orthogonal, and the overlap as far off. A Newton-Schulz step mends both.
      if (10 * aim.noise / std::sqrt(rung(depth)) > aim.allowed(cross.share(nuclear))) {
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

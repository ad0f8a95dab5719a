// The nuclear norm and the polar factor of M = Ra Rb^T, for two pivoted factors with norms of about 1.
#pragma once
#include "triangles.h"
#include "turn.h"

namespace bures {

// With the columns in its pivots' order Ra is triangular, which halves the product.
inline Matrix<double> multiply_factors(const Team& team, Scratch& lasting, Factor a, Factor b, Index p, Index k) {
  const Matrix<double> m = lasting.matrix<double>(p, k);
  Scratch scratch(team);
  const int32_t* places = places_of(team, scratch, a);
  const Matrix<double> left = scratch.matrix<double>(a.d, p), right = scratch.matrix<double>(a.d, k);
  pack_columns(team, a, p, places, left), pack_columns(team, b, k, places, right);
  team.barrier();
  const Index height = round_up(std::clamp<Index>(p / 8, 1, 96 * team.size), team.size * kPad<double>);
  for (Index top = 0; top < p; top += height)
    product(team, transposed(left).at(top, top), right.block(top, 0, a.d - top, right.columns),
            m.block(top, 0, std::min(height, m.rows - top), right.columns));
  return m;
}

// M^T M as Rb A Rb^T, for factors of full rank. That takes half the operations, but more passes over memory.
// A is rebuilt from its factor unless it is the symmetric part of `whole`.
constexpr Index kSandwichedFrom = 256;
template <class T>
void sandwich_factors(const Team& team, Factor a, Factor b, const Source& whole, Matrix<T> g) {
  const Index d = a.d;
  Scratch scratch(team);
  const Matrix<T> triangle = scratch.matrix<T>(d, d), filling = scratch.matrix<T>(d, d);
  const int32_t *in_b = places_of(team, scratch, b);
  if (whole.data) {
    const Source symmetric{{g.data, sizeof(T) == 8, false, d, d}};
    whole.visit([&](auto* data) {
      write_with_twins<std::remove_pointer_t<decltype(data)>>(
          team, whole, symmetric,
          [half = whole.scale / 2](Index, Index, Wide entry, Wide twin) { return (entry + twin) * half; });
    });
    reorder(team, symmetric, b.pivots, d, filling);
  } else {
    const int32_t* in_a = places_of(team, scratch, a);
    int32_t* order = scratch.array<int32_t>(d);
    for (Index j = 0; team.leads() && j < d; j++) order[in_b[j]] = in_a[j];
    pack_triangle(team, a, triangle);
    Triangle(triangle, Half::kUpper).gram(team, g);
    mirror(team, g, Half::kUpper);
    reorder(team, source_of(g), order, d, filling);
  }
  pack_columns(team, b, d, in_b, triangle);
  team.barrier();
  Triangle(triangle, Half::kLower).sandwich(team, filling, g);
}

// From this size on, a float32 result with no gradient is first sought in float32.
constexpr Index kNarrowFrom = 384;
inline bool may_be_narrow(Index d, const Aim& aim) { return !aim.is_double && d >= kNarrowFrom; }

// |M|_* in float32, or NaN if that may be less accurate than the aim asks. Only a flat spectrum passes.
inline double narrow_nuclear_norm(const Team& team, Factor a, Factor b, const Source& whole, double weight, Aim aim) {
  const Index d = a.d;
  // The first rows are about as long as the largest singular value, and the pivots as the others, which foretells
  // the doubt in `trusted_trace`.
  double inverse_squares = 0;
  for (Index i = 0; i < d; i++) inverse_squares += std::pow(a.pivot(i) * b.pivot(i), -2);
  const double foretold = 4 * aim.narrow_noise * dot(a.r, a.r, d) * dot(b.r, b.r, d) * std::sqrt(inverse_squares);
  if (!(weight * foretold <= aim.value_error)) return std::nan("");
  Scratch scratch(team);
  const Matrix<float> g = scratch.matrix<float>(d, d);
  const Reduced t{d, kNarrowBand, scratch.array<double>((kNarrowBand + 1) * d), {}};
  sandwich_factors(team, a, b, whole, g);
  reduce_to_band<float, kNarrowBand>(team, source_of(g).flipped(), t);
  team.barrier();
  Census census(t);
  aim.noise = aim.narrow_noise;
  return trusted_trace(t, census, {{}, d, d, d, weight}, aim).value;
}

// `turn` of M. P is d x d. `whole` is Ra^T Ra, if that is at hand.
inline double meet(const Team& team, Factor a, Factor b, double weight, const Aim& aim, Tensor out,
                   const Source& whole = {}, double* spectrum = nullptr) {
  if ((out.is_transposed = a.rank() < b.rank())) std::swap(a, b);
  const Index d = a.d, p = std::max<Index>(a.rank(), 1), k = std::max<Index>(b.rank(), 1);
  Scratch scratch(team);
  Cross cross{{}, p, k, k, weight};
  if (b.rank() == d) {
    double fraction = 1;
    int exponents = 0;
    for (Index i = 0; i < d; i++) {
      int exponent = 0;
      fraction *= a.pivot(i) * b.pivot(i);
      if (fraction < 1e-100) fraction = std::frexp(fraction, &exponent), exponents += exponent;
    }
    cross.log_determinant = std::log(fraction) + exponents * std::log(2.0);
    cross.spectrum = spectrum;
  }
  if (k == d && !out.data && may_be_narrow(d, aim))
    if (const double nuclear = narrow_nuclear_norm(team, a, b, whole, weight, aim); !std::isnan(nuclear)) return nuclear;
  auto form = [&](const Team& workers, Scratch& room) { return multiply_factors(workers, room, a, b, p, k); };
  if (k == d && d >= kSandwichedFrom && (spectrum || !out.data)) {
    cross.gram = [&](const Team& workers, Matrix<double> g) { sandwich_factors(workers, a, b, whole, g); };
    cross.form = std::ref(form);
  } else {
    cross.m = form(team, scratch);
  }
  return turn(team, cross, aim, out);
}

}  // namespace bures

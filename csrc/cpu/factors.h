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

// Whether Rb is a triangle among the pivots of Ra and zero elsewhere, as it is if only dead variables cost rank.
inline bool is_nested(Factor a, Factor b) {
  const Index d = a.d, k = b.rank();
  std::vector<char> sides(d);
  for (Index i = 0, p = a.rank(); i < p; i++) sides[a.pivots[i]] = 1;
  for (Index i = 0; i < k; i++)
    if (!sides[b.pivots[i]]++) return false;
  for (Index j = 0; j < d; j++)
    for (Index i = 0; i < k && sides[j] != 2; i++)
      if (b.r[i * d + j] != 0) return false;
  return true;
}

// How many variables are dead in neither factor, which bounds the rank of M.
inline Index shared_variables(Factor a, Factor b) {
  auto is_live = [](Factor factor, Index rank, Index j) {
    for (Index i = 0; i < rank; i++)
      if (factor.r[i * factor.d + j] != 0) return true;
    return false;
  };
  Index count = 0;
  for (Index j = 0, p = a.rank(), k = b.rank(); j < a.d; j++) count += is_live(a, p, j) && is_live(b, k, j);
  return count;
}

// M^T M as Rb A Rb^T, for nested factors. That takes half the operations, but more passes over memory.
// A is rebuilt from its factor unless it is the symmetric part of `whole`.
constexpr Index kSandwichedFrom = 256;
template <class T>
void sandwich_factors(const Team& team, Factor a, Factor b, const Source& whole, Matrix<T> g) {
  const Index d = a.d, p = a.rank(), k = b.rank();
  Scratch scratch(team);
  const Matrix<T> room = scratch.matrix<T>(d, d), filling = scratch.matrix<T>(d, d);
  const Matrix<T> part = filling.block(0, 0, g.rows, g.columns);
  const int32_t* in_b = places_of(team, scratch, b);
  if (whole.data) {
    const Source symmetric{{room.data, sizeof(T) == 8, false, d, d}};
    whole.visit([&](auto* data) {
      write_with_twins<std::remove_pointer_t<decltype(data)>>(
          team, whole, symmetric,
          [half = whole.scale / 2](Index, Index, Wide entry, Wide twin) { return (entry + twin) * half; });
    });
    reorder(team, symmetric, b.pivots, k, part);
  } else {
    const int32_t* in_a = places_of(team, scratch, a);
    int32_t* order = scratch.array<int32_t>(k);
    for (Index i = 0; team.leads() && i < k; i++) order[i] = in_a[b.pivots[i]];
    const Index padded = round_up(p, kPad<T>);
    const Matrix<T> triangle = filling.block(0, 0, padded, padded), rebuilt = room.block(0, 0, padded, padded);
    pack_triangle(team, a, triangle);
    Triangle(triangle, Half::kUpper).gram(team, rebuilt);
    mirror(team, rebuilt, Half::kUpper);
    reorder(team, source_of(rebuilt), order, k, part);
  }
  pack_columns(team, b, k, in_b, room.block(0, 0, room.rows, g.columns));
  team.barrier();
  Triangle(room.block(0, 0, g.rows, g.columns), Half::kLower).sandwich(team, part, g);
}

// From this size on, a float32 result with no gradient is first sought in float32.
constexpr Index kNarrowFrom = 384;
inline bool may_be_narrow(Index d, const Aim& aim) { return !aim.is_double && d >= kNarrowFrom; }

// |M|_* in float32, or NaN if that may be less accurate than the aim asks. Only a flat spectrum passes.
inline double narrow_nuclear_norm(const Team& team, Factor a, Factor b, const Source& whole, double weight, Aim aim) {
  const Index d = a.d, k = b.rank();
  // The first rows are about as long as the largest singular value, and the pivots as the others, which foretells
  // the doubt in `trusted_trace`.
  double inverse_squares = 0;
  for (Index i = 0; i < k; i++) inverse_squares += std::pow(a.pivot(i) * b.pivot(i), -2);
  const double foretold = 4 * aim.narrow_noise * dot(a.r, a.r, d) * dot(b.r, b.r, d) * std::sqrt(inverse_squares);
  if (!(weight * foretold <= aim.value_error)) return std::nan("");
  Scratch scratch(team);
  const Matrix<float> g = scratch.matrix<float>(k, k);
  const Reduced t{k, kNarrowBand, scratch.array<double>((kNarrowBand + 1) * k), {}};
  sandwich_factors(team, a, b, whole, g);
  reduce_to_band<float, kNarrowBand>(team, source_of(g).flipped(), t);
  team.barrier();
  Census census(t);
  aim.noise = aim.narrow_noise;
  return trusted_trace(team, t, census, {{}, k, k, k, weight}, aim).value;
}

// For factors with the same pivots, in any order.
inline double log_determinant(Factor a, Factor b) {
  double fraction = 1;
  int exponents = 0;
  for (Index i = 0, k = b.rank(); i < k; i++) {
    int exponent = 0;
    fraction *= a.pivot(i) * b.pivot(i);
    if (fraction < 1e-100) fraction = std::frexp(fraction, &exponent), exponents += exponent;
  }
  return std::log(fraction) + exponents * std::log(2.0);
}

// `turn` of M. P is d x d. `whole` is Ra^T Ra, if that is at hand.
inline double meet(const Team& team, Factor a, Factor b, double weight, const Aim& aim, Tensor out, Source whole = {},
                   double* spectrum = nullptr) {
  if ((out.is_transposed = a.rank() < b.rank())) std::swap(a, b), whole = {};
  const Index p = std::max<Index>(a.rank(), 1), k = std::max<Index>(b.rank(), 1);
  const bool nested = b.rank() == a.d || (k >= kSandwichedFrom && is_nested(a, b));
  if (nested && !out.data && may_be_narrow(k, aim)) {
    const double nuclear = narrow_nuclear_norm(team, a, b, whole, weight, aim);
    if (!std::isnan(nuclear)) return nuclear;
  }
  Scratch scratch(team);
  Cross cross{{}, p, k, k, weight};
  // Dead variables make no angles while those of one side are dead in the other too.
  cross.may_be_oblique = p < a.d && !(is_nested(a, a) && is_nested(a, b));
  if (cross.may_be_oblique && !out.data) cross.rank = std::clamp<Index>(shared_variables(a, b), 1, k);
  if (nested && p == k) cross.log_determinant = log_determinant(a, b);
  if (b.rank() == a.d) cross.spectrum = spectrum;
  auto form = [&](const Team& workers, Scratch& room) { return multiply_factors(workers, room, a, b, p, k); };
  if (nested && k >= kSandwichedFrom && (cross.spectrum || !out.data)) {
    cross.gram = [&](const Team& workers, Matrix<double> g) { sandwich_factors(workers, a, b, whole, g); };
    cross.times = [&](const Team& workers, Scratch& room, const Source& v) {
      const Matrix<double> half = multiply<double>(workers, room, Source{b.rows(k)}.flipped(), v);
      return multiply<double>(workers, room, Source{a.rows(p)}, source_of(half.block(0, 0, a.d, v.columns)));
    };
    cross.form = std::ref(form);
  } else {
    cross.m = form(team, scratch);
  }
  return turn(team, cross, aim, out);
}

}  // namespace bures

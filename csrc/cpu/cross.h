// A matrix M whose nuclear norm or polar factor is wanted, and to how many digits.
#pragma once
#include "quadrature.h"

namespace bures {

// As in bures_ops/tolerances.py, which explains each number.
struct Aim {
  double value_error, root_error, near, floor, last_span, rough_span, is_double;
  double noise, graded_error, graded_span, small, least_pivot, cancellation;
  double residual_below, residual_error, rotated_span, root_bound_span;
  double narrow_noise, narrow_sums, probe_odds, determinant_margin, measured_noise, basis_span;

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
  // Angles between the sides' ranges can spread the singular values, though each side is well conditioned.
  bool may_be_oblique = true;
  // If one round resolves every singular value, M^T M is left here as a Spectrum and P is not made.
  double* spectrum = nullptr;
  // Where given, these make M^T M, M times a few columns, and M only if P is needed after all.
  std::function<void(const Team&, Matrix<double>)> gram = nullptr;
  std::function<Matrix<double>(const Team&, Scratch&, const Source&)> times = nullptr;
  std::function<Matrix<double>(const Team&, Scratch&)> form = nullptr;

  // The distance as a share of its traces.
  double share(double nuclear) const { return 1 - weight * (nuclear - added); }
};

}  // namespace bures

// What the whole-operator kernels share. They take the problems that are plainly sound, and refuse the rest.
#pragma once
#include "factors.h"
#include "matrix_input.h"

namespace bures {

// Everything about a call but its addresses, as backends/cpp_plans.py packs it.
struct Job {
  static constexpr int kDimensions = 6;
  Index entries, n, m, d, is_double, state_size;
  // Where leading dimensions broadcast: their sizes, last first, and each side's strides and number of matrices.
  Index broadcasts, sizes[kDimensions], strides[2][kDimensions], counts[2];
  Index gives_maps, only_definite;
  Aim aim;
  RankRule rule;
  struct {
    // `Reach` in bures_ops/tolerances.py.
    double inverse, definite_cut, singular_cut, most_left_out;
    double least_share, least_even, least_singular, quiet, misfit, own_misfit, projector_misfit, like_units;
    double least_whitened, least_narrow, least_rotated, even;

    // A singular matrix's inverse must cut between the two parts of its spectrum, and magnifies what its factor left
    // out. The range's eigenvalues lie between `least` and `top`.
    template <class Number>
    auto inverts(Number least, Number top, Number left_out) const {
      return (least > singular_cut * top) & (left_out <= singular_cut * top / 3) & (left_out <= most_left_out * least);
    }
  } root;
  struct {
    double features, center, eps, weights[2], means, least_pivot;
    Cutoff cutoff;
    double trusted_pivot, noise;
  } rows;

  // The distance's gradient is I - T. A map is wanted without that I, which would cost a small T its digits.
  double identity() const { return !gives_maps; }
  Index height(int side) const { return side ? m : n; }
};

// A call's tensors, or one problem's part of them. Those that the call lacks are null.
struct Operands {
  Tensor inputs[2], gradients[2];
  Tensor result;  // or, in backward, the gradient that comes down to it
  double* state;  // its first number says whether the problem was refused, and the rest is the kernel's own

  Operands entry(Index i, Index state_size) const {
    auto part = [i](const Tensor& t) { return t.data ? t.entry(i) : t; };
    return {{part(inputs[0]), part(inputs[1])},
            {part(gradients[0]), part(gradients[1])},
            part(result),
            state ? state + i * state_size : nullptr};
  }
};

inline void set_first(const Tensor& t, double value) {
  t.visit([&](auto* data) { *data = value; });
}

// Hands out consecutive pieces of a problem's state.
class Pieces {
 public:
  explicit Pieces(double* memory) : next_(memory) {}
  double* take(Index count) { return std::exchange(next_, next_ + count); }

 private:
  double* next_;
};

inline bool are_equal(const Job& job, const Operands& operands) {
  bool equal = job.n == job.m;
  operands.inputs[0].visit([&](auto* first) {
    equal = equal && std::equal(first, first + job.n * job.d, static_cast<decltype(first)>(operands.inputs[1].data));
  });
  return equal;
}

// The distance from its terms, or NaN if it is too small for that.
inline double distance_or_nan(const Job& job, const Operands& operands, double traces, double cross_term) {
  const double distance = traces - cross_term, near = job.aim.near;
  if (std::isnan(distance)) return distance;
  if (near == 0 || job.gives_maps) return std::max(distance, 0.0);
  return are_equal(job, operands) ? 0 : distance >= near * traces ? distance : std::nan("");
}

inline double weight_of(double a, double b) { return a > 0 && b > 0 ? 2 / (a / b + b / a) : 0; }

// Whether two sides go quicker on a thread each than on all threads in turn.
inline bool are_worked_apart(const Team& team, const Job& job) {
  const bool alike = 2 * job.n < 3 * job.m && 2 * job.m < 3 * job.n;
  return (team.size == 2 && alike) || (job.n + job.m) * job.d < 20000;
}

}  // namespace bures

// Checks of a root, for O(d^2) operations. A NaN fails them.
#pragma once
#include "job.h"
#include "noise.h"

namespace bures {

class Probes {
 public:
  static constexpr Index kCount = 8;

  Probes(const Team& team, Index d) : team_(team), d_(d), scratch_(team) {}

  // Noise times scale(row, column).
  template <class Scale>
  Matrix<double> draw(Scale scale) {
    return Noise().matrix(team_, scratch_, d_, kCount, scale);
  }

  Matrix<double> times(Matrix<double> a, Matrix<double> z, double gain = 1) {
    const Matrix<double> out = scratch_.matrix<double>(d_, kCount);
    product(team_, plain(a), z.block(0, 0, d_, kCount), out, {gain});
    team_.barrier();
    return out;
  }

  template <class Limit>
  bool agree(Matrix<double> a, Matrix<double> b, Limit limit) const {
    for (Index i = 0; i < d_; i++)
      for (Index j = 0; j < kCount; j++)
        if (!(std::abs(a[i][j] - b[i][j]) <= limit(i, j))) return false;
    return true;
  }

 private:
  const Team& team_;
  const Index d_;
  Scratch scratch_;
};

// Whether S S is R^T R, on each variable's own scale and in norm. Alternate probes test each.
inline bool squares_back(const Team& team, Matrix<double> s, Factor factor, Index rank, const MatrixInput& input,
                         double own_misfit, double misfit) {
  const Index d = input.d;
  Probes probes(team, d);
  auto deviation = [&](Index i) { return std::sqrt(std::abs(input.variance(i))); };
  const Matrix<double> z = probes.draw([&](Index i, Index j) { return j % 2 ? 1 : reciprocal_or_zero(deviation(i)); });
  const Matrix<double> found = probes.times(s, probes.times(s, z));
  Scratch scratch(team);
  const Source r{factor.rows(rank)};
  const Matrix<double> half = multiply<double>(team, scratch, r, source_of(z.block(0, 0, d, Probes::kCount)));
  const Matrix<double> expected =
      multiply<double>(team, scratch, r.flipped(), source_of(half.block(0, 0, rank, Probes::kCount)));
  double squares = 0;  // each probe's are about those of S S - R^T R, and may be a ninth of that by chance
  for (Index i = 0; i < d; i++)
    for (Index j = 1; j < Probes::kCount; j += 2) squares += std::pow(found[i][j] - expected[i][j], 2);
  return 3 * std::sqrt(squares / (Probes::kCount / 2)) <= misfit * input.norm &&
         probes.agree(found, expected, [&](Index i, Index j) { return j % 2 ? INFINITY : own_misfit * deviation(i); });
}

// Whether S S has the diagonal of A. That is where float32 reflections miss most, if a strong direction meets sums of
// equal terms.
inline bool keeps_variances(const Team& team, Matrix<float> s, const MatrixInput& input, double own_misfit) {
  Scratch scratch(team);
  bool* agrees = scratch.array<bool>(team.size);
  const Range mine = team.share(input.d);
  bool is_near = true;
  for (Index i = mine.begin; i < mine.end; i++)
    is_near &= std::abs(dot(s[i], s[i], input.d) - input.variance(i)) <= own_misfit * input.variance(i);
  agrees[team.rank] = is_near;
  team.barrier();
  return std::count(agrees, agrees + team.size, true) == team.size;
}

// Whether `gain` W A W is a projector.
inline bool projects(const Team& team, Matrix<double> w, Matrix<double> a, Index d, double gain, double misfit) {
  Probes probes(team, d);
  auto whitened = [&](Matrix<double> z) { return probes.times(w, probes.times(a, probes.times(w, z)), gain); };
  const Matrix<double> once = whitened(probes.draw([](Index, Index) { return 1.0; }));
  return probes.agree(whitened(once), once, [&](Index, Index) { return misfit; });
}

}  // namespace bures

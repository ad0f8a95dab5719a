// The root or the inverse root of a matrix, by the mathematics of linalg/roots.py.
// The G of root_state.h is A's live variables, or else R R^T for their factor R, with B = G^(-1/2) R. The second is
// quicker at a low rank, and keeps variables in very small units.
#pragma once
#include "live.h"
#include "probes.h"
#include "root_state.h"

namespace bures {

class DirectRoots : public RootState {
 public:
  static constexpr int kInputs = 1;

  static double work(const Job& job) { return 10.0 * job.d * job.d * (job.d + 30) + 1e5; }
  // A small matrix is worked on one thread throughout.
  static double phases(const Job& job) { return job.d < 160 ? job.d : 4; }

  DirectRoots(const Team& team, const Job& job, const Operands& operands)
      : RootState(team, job, operands), live_(team, scratch_, operands.inputs[0]) {}

  bool forward() {
    if (live_.count < (job_.only_definite ? d_ : 1)) return false;
    MatrixInput input(live_.gathered(scratch_), memory_ + kHead);
    scale_ = input.scale, size_ = input.d, input.had_dead = size_ < d_;
    // Beside dead variables, faint ones mostly mean a singular matrix. Its factor would show that as soon as a test.
    const bool factors_first = input.had_dead && input.least_variance() <= 2 * job_.rule.sure;
    if (!factors_first && may_be_definite(input)) {
      if (!input.reduce(team_, job_.rule)) return false;
      if (is_plainly_definite(input)) return by_reduction(input);
      if (!job_.only_definite && has_like_units(input) && splits_by_counts(input)) return by_reduction(input);
    }
    if (job_.only_definite) return false;
    const Factor factor{scratch_.array<double>(size_ * size_), scratch_.array<int32_t>(size_), size_};
    Findings found = input.ranked_factor(team_, job_.rule, 1, factor);
    if (factors_first && input.is_whole && input.least_variance() >= job_.root.least_share &&
        input.reduce(team_, job_.rule) && is_plainly_definite(input))
      return by_reduction(input);
    if (input.is_indefinite) {
      if (!input.reduce(team_, job_.rule)) return false;
      if ((has_like_units(input) || !keeps()) && splits_by_counts(input)) return by_reduction(input);
      found = input.nearest_factor(team_, job_.rule, 1, factor);
    }
    if (found.rank < 1) return false;
    return inverse_ ? inverse_root(input, factor, found) : root(input, factor, found.rank);
  }

 private:
  // Below this size float32 reflections are no quicker.
  static constexpr int kSmallestNarrow = 48;

  bool keeps() const { return operands_.state; }
  // Whether R R^T is so much smaller than A that it pays for the products with R.
  bool is_low(Index rank) const { return 10 * rank < 7 * live_.count; }

  // No eigenvalue is larger than the least variance, so the diagonal can show that a reduction is in vain.
  bool may_be_definite(MatrixInput& input) const {
    const double variance = input.least_variance();
    if (variance < job_.root.least_share || input.begins_singular(team_, job_.rule)) return false;
    return variance > 2 * job_.rule.sure || input.is_definite(team_, job_.rule, job_.rule.sure);
  }

  // Once it is reduced. The largest variance is 1, so an eigenvalue bounds those of the correlations from below.
  bool is_plainly_definite(MatrixInput& input) {
    return survey(0, has_like_units(input) ? job_.root.least_even : job_.root.least_share) &&
           least() > job_.root.definite_cut * top_ &&
           (least() > 2 * job_.rule.sure || input.is_whole || input.is_definite(team_, job_.rule, job_.rule.sure));
  }

  // A's eigenvalues bound those of its correlations, so they may show that it is singular, and where its rank ends.
  bool splits_by_counts(const MatrixInput& input) {
    const Counts counts(reduced());
    const double variance = input.least_variance(), floor = input.is_indefinite * job_.rule.sign_floor * input.norm;
    if (counts.below(job_.rule.margin * variance) == 0 || !input.is_near(job_.rule)) return false;
    const Index null = counts.below(std::max(job_.rule.level * variance, floor));
    if (!inverse_) return input.is_indefinite ? split(null) : splits_quietly(null);
    const Index dropped = counts.below_share(job_.root.singular_cut);
    return (dropped == null || !is_mixed(input)) && splits_quietly(dropped);
  }

  bool root(MatrixInput& input, Factor factor, Index rank) {
    if (keeps() && rank == d_) return false;
    auto squares_back = [&](double misfit) {
      return [&, misfit](Matrix<double> s) {
        return bures::squares_back(team_, s, factor, rank, input, job_.root.own_misfit, misfit);
      };
    };
    // Cutting A itself is quicker, but the rounding of large variables may outweigh a direction among small ones.
    if (!is_low(rank) && !input.is_indefinite && input.least_variance() > job_.root.least_share &&
        input.reduce(team_, job_.rule) && cut_root(size_ - rank, 1, squares_back(job_.rule.level)))
      return true;
    input.grade(team_, job_.rule, 1, factor, rank);
    if (is_steep(factor, rank))
      return !keeps() && root_in_rounds(columns_of(factor, rank), 1, squares_back(job_.root.misfit));
    const Matrix<double> columns = reduce_gram(factor, rank);
    if (rank < d_ && survey(0, job_.root.least_singular)) return by_basis(input, columns);
    return !keeps() && graded_root(columns, 1, squares_back(job_.root.misfit));
  }

  // The root of G without its lowest eigenvalues, times `gain`, if it passes a check.
  template <class Check>
  bool cut_root(Index null, double gain, Check passes) {
    if (!splits_quietly(null)) return false;
    Scratch scratch(team_);
    const Matrix<double> s = scratch.matrix<double>(size_, size_);
    power(false, s);
    if (!passes(s)) return false;
    if (keeps() && size_ < d_) live_.write_selection(basis());
    return finish(s, gain);
  }

  bool inverse_root(MatrixInput& input, Factor factor, const Findings& found) {
    const Index n = input.d, rank = found.rank;
    const double share = input.is_whole ? job_.root.definite_cut : job_.root.singular_cut;
    if (share == 0) return whiten(input, share);
    // The length of a row of R bounds the least eigenvalue that it holds.
    const bool may_lose = is_mixed(input);
    for (Index i = 0; i < rank && may_lose; i++)
      if (dot(factor.r + i * n, factor.r + i * n, n) <= share) return whiten(input, share);
    if (!input.is_reduced && is_low(rank)) {
      const Matrix<double> columns = reduce_gram(factor, rank);
      if (survey(0, job_.root.least_singular) && job_.root.inverts(least(), top_, std::sqrt(found.misfit)))
        return by_basis(input, columns);
      if (may_lose && Counts(reduced()).below_share(share) > 0) return whiten(input, share);
      team_.barrier();
    }
    // A truncated factor would move rounding into the small eigenvalues, so A itself is cut.
    size_ = n;
    if (!input.reduce(team_, job_.rule)) return false;
    const Index null = Counts(reduced()).below_share(share);
    if (n - null < rank && may_lose) return whiten(input, share);
    if (n - null < rank && share < job_.root.least_share) return false;
    return splits_quietly(null) && by_reduction(input);
  }

  // The root of D^-1 C^+ D^-1, for the correlations C and deviations D. Its gradient is left to the next solver.
  bool whiten(MatrixInput& input, double share) {
    const Index n = size_ = input.d;
    if (keeps() || !(input.least_variance() > job_.rule.faintest)) return false;
    const Matrix<double> f = scratch_.matrix<double>(n, n);
    double* weights = scratch_.array<double>(f.rows);
    for (Index j = 0; team_.leads() && j < f.rows; j++) weights[j] = j < n ? 1 / std::sqrt(input.variance(j)) : 0;
    team_.barrier();
    input.pack(team_, f, weights);
    bures::reduce(team_, f, reduced());
    team_.barrier();
    const Index null = share > 0 ? Counts(reduced()).below_share(share) : 0, rank = n - null;
    if (!split(null)) return false;
    const Gap gap = is_cut() ? gap_ : Gap{least() / 2, least() / 2};
    Cut(reduced(), top_, gap, rule(), kDouble).power(team_, -2, f);
    change_basis(team_, reduced(), f, Basis::kOriginal);
    const double shrink = std::sqrt(least() * input.least_variance());
    for (Index j = 0; team_.leads() && j < n; j++) weights[j] *= shrink;
    team_.barrier();
    const Matrix<double> a = scratch_.matrix<double>(n, n);
    auto projects = [&](Matrix<double> w) {
      input.pack(team_, a);
      mirror(team_, a, Half::kUpper);
      return bures::projects(team_, w, a, n, 1 / (shrink * shrink), job_.root.projector_misfit);
    };
    if (input.least_variance() > job_.root.least_whitened) {
      for (Index i = team_.rank; i < a.rows; i += team_.size)
        for (Index j = 0; j < a.columns; j += kWide) store(a[i] + j, load(f[i] + j) * load(weights + j) * weights[i]);
      team_.barrier();
      bures::reduce(team_, a, reduced());
      if (cut_root(null, 1 / shrink, projects)) return true;
    }
    const Factor factor{scratch_.array<double>(n * n), scratch_.array<int32_t>(n), n};
    if (cholesky(team_, f, {job_.rule.regraded, 0}, factor, weights).rank < rank) return false;
    truncate(team_, factor, rank);
    regrade(team_, job_.rule, factor, rank);
    if (is_steep(factor, rank)) return root_in_rounds(columns_of(factor, rank), 1 / shrink, projects);
    return graded_root(reduce_gram(factor, rank), 1 / shrink, projects);
  }

  // A gradient takes the dropped eigenvalues for zero, so they must be far below the others.
  bool splits_quietly(Index null) {
    if (!split(null)) return false;
    if (!keeps()) return true;
    const Counts counts(reduced());
    const double noise = job_.root.quiet * least();
    return counts.below(-noise) == 0 && counts.below(noise) == null;
  }

  // Whether an inverse may have to be cut at unit variances.
  bool is_mixed(const MatrixInput& input) const {
    return job_.root.definite_cut == 0 && input.least_variance(job_.rule.faintest) * job_.root.like_units < 1;
  }

  bool has_like_units(const MatrixInput& input) const { return input.least_variance() * job_.root.even >= 1; }

  // A float32 result with even variances is rounded by about as much as float32 reflections would move it.
  // The gradient of an inverse magnifies that the most.
  bool is_narrow(const MatrixInput& input) const {
    return !job_.is_double && input.d >= kSmallestNarrow && rung(depth_) >= job_.root.least_narrow &&
           (inverse_ && keeps() ? has_like_units(input) : input.is_even(job_.rule));
  }

  bool by_reduction(const MatrixInput& input) {
    if (keeps() && size_ < d_) live_.write_selection(basis());
    if (is_narrow(input)) {
      Scratch scratch(team_);
      const Matrix<float> f = scratch.matrix<float>(size_, size_);
      power(inverse_, f);
      if (inverse_ || is_cut() || keeps_variances(team_, f, input, job_.root.own_misfit)) return finish(f);
    }
    const Matrix<double> f = scratch_.matrix<double>(size_, size_);
    return power(inverse_, f), finish(f);
  }

  // Whether the rows of R show that R R^T has an eigenvalue below its rounding.
  static bool is_steep(Factor factor, Index rank) {
    const double *first = factor.r, *last = first + (rank - 1) * factor.d;
    return dot(last, last, factor.d) < rung(kRoundingRung) * dot(first, first, factor.d);
  }

  Matrix<double> columns_of(Factor factor, Index rank) {
    size_ = rank;
    return transposed_copy(team_, scratch_, Source{factor.rows(rank)});
  }

  // Makes G = R R^T the reduced matrix, and returns R^T.
  Matrix<double> reduce_gram(Factor factor, Index rank) {
    const Matrix<double> columns = columns_of(factor, rank);
    Scratch scratch(team_);
    bures::reduce_gram(team_, columns, factor.d, scratch.matrix<double>(rank, rank), reduced());
    return columns;
  }

  // F becomes G^(-1/2), and B^T is returned.
  Matrix<double> orthonormal(Matrix<double> columns, Matrix<double> f, Accuracy accuracy) {
    const Matrix<double> b = scratch_.matrix<double>(live_.count, size_);
    original_power(team_, reduced(), top_, rule_down_to(depth_, accuracy), true, f);
    product(team_, plain(columns), f.block(0, 0, size_, f.columns), b);
    team_.barrier();
    return b;
  }

  Source trimmed(Matrix<double> columns) const { return source_of(columns.block(0, 0, live_.count, size_)); }

  // S = B^T R, and its inverse is B^T G^(-1/2) B.
  bool by_basis(const MatrixInput& input, Matrix<double> columns) {
    const Matrix<double> f = scratch_.matrix<double>(size_, size_), b = orthonormal(columns, f, accuracy());
    if (keeps()) live_.spread_rows(b, basis());
    if (inverse_) product(team_, plain(b), f.block(0, 0, size_, f.columns), columns);
    team_.barrier();
    const Source left = trimmed(b), right = trimmed(columns).flipped();
    return is_narrow(input) ? finish(symmetric_product<float>(team_, scratch_, left, right))
                            : finish(symmetric_product<double>(team_, scratch_, left, right));
  }

  // The root of R^T R, times `gain`, if it passes a check. A graded G usually keeps its least eigenvalues to many
  // digits.
  template <class Check>
  bool graded_root(Matrix<double> columns, double gain, Check passes) {
    if (survey(0, rung(kRoundingRung))) {
      const Matrix<double> b = orthonormal(columns, scratch_.matrix<double>(size_, size_), kDouble);
      const Matrix<double> s = symmetric_product<double>(team_, scratch_, trimmed(b), trimmed(columns).flipped());
      if (passes(s)) return finish(s, gain);
    }
    return root_in_rounds(columns, gain, passes);
  }

  // The same where B takes several rounds.
  template <class Check>
  bool root_in_rounds(Matrix<double> columns, double gain, Check passes) {
    const Index n = live_.count;
    const Source b{{scratch_.array<double>(n * size_), true, false, n, size_}};
    double* sizes = scratch_.array<double>(columns.rows);
    for (Index j = 0; team_.leads() && j < columns.rows; j++) sizes[j] = dot(columns[j], columns[j], size_);
    turn(team_, {columns, n, size_, size_, 0}, job_.aim, b);
    team_.barrier();
    const Matrix<double> twins = multiply<double>(team_, scratch_, b, trimmed(columns).flipped());
    // Of two twins the one in the larger variable's row is the more accurate, as in `graded_symmetric_part`.
    const Source s{{scratch_.array<double>(n * n), true, false, n, n}};
    write_with_twins(team_, source_of(twins), s, [&, grade = job_.rule.grade](Index i, Index j, Wide entry, Wide twin) {
      const Wide others = load(sizes + j);
      return sizes[i] > grade * others ? entry : others > grade * sizes[i] ? twin : (entry + twin) * 0.5;
    });
    pack(team_, s, n, n, twins);
    return passes(twins) && finish(twins, gain);
  }

  template <class T>
  bool finish(Matrix<T> f, double gain = 1) {
    gain *= inverse_ ? 1 / std::sqrt(scale_) : std::sqrt(scale_);
    live_.write(operands_.result, [&](const Tensor& out) { write_symmetric(f, out, gain); });
    return save(sizeof(T) == 4), true;
  }

  const LiveVariables live_;
};

}  // namespace bures

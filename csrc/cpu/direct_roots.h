// The root or the inverse root of a matrix and its gradient, by the mathematics of linalg/roots.py.
// A's rank comes from its factor. What is kept for the gradient is A = B^T G B, with orthonormal rows B and G in
// reduced form. G is A itself, or its live variables, and is then cut at a gap if it is singular. Or else it is
// R R^T for the factor R, with B = G^(-1/2) R: that is quicker at a low rank, and keeps variables in small units.
#pragma once
#include "live.h"
#include "probes.h"

namespace bures {

class DirectRoots {
 public:
  static constexpr int kInputs = 1;

  static Index state_size(const Job& job) { return kHead + std::max(Reduced::doubles(job.d), 2 * job.d * job.d); }
  static double work(const Job& job) { return 10.0 * job.d * job.d * (job.d + 30) + 1e5; }
  // A small matrix is worked on one thread throughout.
  static double phases(const Job& job) { return job.d < 160 ? job.d : 4; }

  DirectRoots(const Team& team, const Job& job, const Operands& operands)
      : team_(team),
        job_(job),
        operands_(operands),
        d_(job.d),
        inverse_(job.root.inverse),
        scratch_(team),
        memory_(operands.state ? operands.state + 1 : scratch_.array<double>(kHead + Reduced::doubles(d_))),
        live_(team, scratch_, operands.inputs[0]) {}

  bool forward() {
    if (live_.count < (job_.only_definite ? d_ : 1)) return false;
    MatrixInput input(live_.gathered(scratch_), memory_ + kHead);
    scale_ = input.scale, size_ = input.d;
    if (may_be_definite(input)) {
      if (!input.reduce(team_, job_.rule)) return false;
      // The largest variance is 1, so an eigenvalue bounds those of the correlations from below.
      if (survey(0, has_like_units(input) ? job_.root.least_even : job_.root.least_share) &&
          least() > job_.root.definite_cut * top_ &&
          (least() > 2 * job_.rule.sure || input.is_definite(team_, job_.rule, job_.rule.sure)))
        return by_reduction(input);
      if (!job_.only_definite && has_like_units(input) && splits_by_counts(input)) return by_reduction(input);
    }
    if (job_.only_definite) return false;
    const Factor factor{scratch_.array<double>(size_ * size_), scratch_.array<int32_t>(size_), size_};
    Findings found = input.ranked_factor(team_, job_.rule, 1, factor);
    if (input.is_indefinite) {
      if (!input.reduce(team_, job_.rule)) return false;
      if ((has_like_units(input) || !keeps()) && splits_by_counts(input)) return by_reduction(input);
      found = input.nearest_factor(team_, job_.rule, 1, factor);
    }
    if (found.rank < 1) return false;
    return inverse_ ? inverse_root(input, factor, found) : root(input, factor, found.rank);
  }

  void backward() {
    // Nothing in a state is trusted as a size.
    auto whole = [](double kept, Index most) { return kept >= 1 && kept <= most ? Index(kept) : most; };
    scale_ = memory_[0], top_ = memory_[1], depth_ = whole(memory_[2], kRungs), size_ = whole(memory_[3], d_);
    gap_ = {memory_[4], memory_[5]};
    memory_[6] == 1 && !job_.is_double ? gradient<float>() : gradient<double>();
  }

 private:
  static constexpr Index kHead = 7;
  // Below this size float32 reflections are no quicker.
  static constexpr int kSmallestNarrow = 48;

  Reduced reduced() const { return Reduced::in(memory_ + kHead, size_); }
  Source basis() const { return {{memory_ + kHead + Reduced::doubles(size_), true, false, d_, size_}}; }  // B^T
  Accuracy accuracy() const { return job_.is_double ? kDouble : kSingle; }
  const Rule& rule() const { return rule_down_to(depth_, accuracy()); }
  double least() const { return top_ * rung(depth_); }
  bool is_cut() const { return gap_.half > 0; }
  bool keeps() const { return operands_.state; }
  // Whether R R^T is so much smaller than A that it pays for the products with R.
  bool is_low(Index rank) const { return 10 * rank < 7 * live_.count; }

  // No eigenvalue is larger than the least variance, so the diagonal can show that a reduction is in vain.
  bool may_be_definite(MatrixInput& input) const {
    const double variance = input.least_variance();
    if (variance < job_.root.least_share || input.begins_singular(team_, job_.rule)) return false;
    return variance > 2 * job_.rule.sure || input.is_definite(team_, job_.rule, job_.rule.sure);
  }

  // A's eigenvalues bound those of its correlations, so they may show that it is singular, and where its rank ends.
  bool splits_by_counts(const MatrixInput& input) {
    const Counts counts(reduced());
    const double variance = input.least_variance(), floor = input.is_indefinite * job_.rule.sign_floor * input.norm;
    if (counts.below(job_.rule.margin * variance) == 0 || !input.is_near(job_.rule)) return false;
    const Index null = counts.below(std::max(job_.rule.level * variance, floor));
    if (!inverse_) return split(null);
    const Index dropped = counts.below_share(job_.root.singular_cut);
    return (dropped == null || !is_mixed(input)) && splits_inverse(counts, dropped);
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
    const Matrix<double> columns = reduce_gram(factor, rank);
    if (rank < d_ && survey(0, job_.root.least_singular)) return by_basis(input, columns);
    return !keeps() && graded_root(columns, 1, squares_back(job_.root.misfit));
  }

  // The root of G without its lowest eigenvalues, times `gain`, if it passes a check.
  template <class Check>
  bool cut_root(Index null, double gain, Check passes) {
    if (!split(null)) return false;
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
    const Counts counts(reduced());
    const Index null = counts.below_share(share);
    if (n - null < rank && may_lose) return whiten(input, share);
    if (n - null < rank && share < job_.root.least_share) return false;
    return splits_inverse(counts, null) && by_reduction(input);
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
      for (Index top = team_.rank * kPad<double>; top < a.rows; top += team_.size * kPad<double>) mirror_strip(a, top);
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
    return graded_root(reduce_gram(factor, rank), 1 / shrink, projects);
  }

  // Finds the range of the eigenvalues above the lowest `null`. False if it ends below that share of the largest.
  bool survey(Index null, double least_share) {
    const int deepest = rung_of_share(least_share);
    Census census(reduced());
    top_ = census.top, depth_ = census.depth(null, deepest), gap_ = {};
    return depth_ <= deepest && top_ > 0;
  }

  bool split(Index null) {
    if (null == size_ || !survey(null, job_.root.least_share)) return false;
    if (null > 0) gap_ = Counts(reduced()).gap_above(null, least());
    return null == 0 || is_cut();
  }

  // An inverse's gradient takes the dropped eigenvalues for zero.
  bool splits_inverse(const Counts& counts, Index null) {
    if (!split(null)) return false;
    const double noise = job_.root.quiet * least();
    return !keeps() || (counts.below(-noise) == 0 && counts.below(noise) == null);
  }

  // Whether an inverse may have to be cut at unit variances.
  bool is_mixed(const MatrixInput& input) const {
    return job_.root.definite_cut == 0 && input.least_variance(job_.rule.faintest) * job_.root.like_units < 1;
  }

  bool has_like_units(const MatrixInput& input) const { return input.least_variance() * job_.root.even >= 1; }

  // A float32 result in like units is rounded by about as much as float32 reflections would move it.
  bool is_narrow(const MatrixInput& input) const {
    return !job_.is_double && input.d >= kSmallestNarrow && rung(depth_) >= job_.root.least_narrow && has_like_units(input);
  }

  // The power of G or, if it is cut, of its upper part.
  template <class T>
  void power(bool inverse, Matrix<T> f) {
    if (!is_cut()) return original_power(team_, reduced(), top_, rule(), inverse, f);
    cut_power(inverse ? -1 : 1, f);
    change_basis(team_, reduced(), f, Basis::kOriginal);
  }

  template <class T>
  void cut_power(int halves, Matrix<T> f) {
    const Cut cut(reduced(), top_, gap_, rule(), accuracy());
    if constexpr (sizeof(T) == 8) {
      cut.power(team_, halves, f);
    } else {
      Scratch scratch(team_);
      const Matrix<double> wide = scratch.matrix<double>(size_, size_);
      cut.power(team_, halves, wide);
      pack(team_, source_of(wide), size_, size_, f);
    }
  }

  bool by_reduction(const MatrixInput& input) {
    if (keeps() && size_ < d_) live_.write_selection(basis());
    auto in = [&](auto f) { return power(inverse_, f), finish(f); };
    return is_narrow(input) ? in(scratch_.matrix<float>(size_, size_)) : in(scratch_.matrix<double>(size_, size_));
  }

  // Makes G = R R^T the reduced matrix, and returns R^T.
  Matrix<double> reduce_gram(Factor factor, Index rank) {
    size_ = rank;
    const Matrix<double> columns = transposed_copy(team_, scratch_, Source{factor.rows(rank)});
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
  // digits. If not, B takes several rounds.
  template <class Check>
  bool graded_root(Matrix<double> columns, double gain, Check passes) {
    const Index n = live_.count;
    if (survey(0, rung(kRoundingRung))) {
      const Matrix<double> b = orthonormal(columns, scratch_.matrix<double>(size_, size_), kDouble);
      const Matrix<double> s = symmetric_product<double>(team_, scratch_, trimmed(b), trimmed(columns).flipped());
      if (passes(s)) return finish(s, gain);
    }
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
  void gradient() {
    Source upstream{operands_.result};
    const double size = sizeof(T) == 4 ? safe_norm(static_cast<const float*>(upstream.data), d_ * d_) : 1;
    upstream.scale = reciprocal_or_zero(size);
    const Matrix<T> g = scratch_.matrix<T>(d_, d_);
    pack(team_, upstream, d_, d_, g);
    add_twins(g);
    const double gain = std::pow(scale_, inverse_ ? -1.5 : -0.5) * size / 2;
    write_symmetric(size_ == d_ ? slope(g) : singular_slope(g), operands_.gradients[0], gain);
  }

  // With C = B U B^T and H the power -1/2 or -3/2 of G, it is the symmetric part of B^T (slope(C) B + 2 H (B U - C B)).
  template <class T>
  Matrix<T> singular_slope(Matrix<T> u) {
    const Source b = basis();
    const Matrix<T> turned = multiply<T>(team_, scratch_, b.flipped(), source_of(u.block(0, 0, d_, d_)));
    const Matrix<T> core = symmetric_product<T>(team_, scratch_, source_of(turned.block(0, 0, size_, d_)), b);
    const Matrix<T> padded = scratch_.matrix<T>(size_, d_), rows = padded.block(0, 0, size_, padded.columns);
    const Matrix<T> h = scratch_.matrix<T>(size_, size_);
    pack(team_, b.flipped(), size_, d_, padded);
    product(team_, plain(core), rows, turned, {-1, 1, turned.data});
    power(true, h);
    Matrix<T> from = turned, to = scratch_.matrix<T>(size_, d_);
    for (int times = 0; times < (inverse_ ? 3 : 1); times++, std::swap(from, to)) {
      team_.barrier();
      product(team_, plain(h), from.block(0, 0, size_, from.columns), to);
    }
    add_twins(core);
    product(team_, plain(slope(core)), rows, from, {0.5, 2, from.data});
    team_.barrier();
    product(team_, transposed(rows), from.block(0, 0, size_, from.columns), u);
    team_.barrier();
    return u;
  }

  template <class T>
  bool finish(Matrix<T> f, double gain = 1) {
    gain *= inverse_ ? 1 / std::sqrt(scale_) : std::sqrt(scale_);
    live_.write(operands_.result, [&](const Tensor& out) { write_symmetric(f, out, gain); });
    const double head[kHead] = {scale_, top_, double(depth_), double(size_), gap_.middle, gap_.half, sizeof(T) == 4};
    if (team_.leads()) std::copy_n(head, kHead, memory_);
    return true;
  }

  // The derivative of the power of G along a symmetric U, which is destroyed.
  template <class T>
  Matrix<T> slope(Matrix<T> u) {
    const Matrix<T> z = scratch_.matrix<T>(size_, size_);
    change_basis(team_, reduced(), u, Basis::kReduced);
    const Terms terms{reduced(), top_, rule(), inverse_};
    if (is_cut()) {
      // With H the upper part's power -1/2 or -3/2, it is slope(Pi U Pi) + H U (I - Pi) and that term's transpose.
      const Matrix<T> f = scratch_.matrix<T>(size_, size_), across = scratch_.matrix<T>(size_, size_);
      auto rows = [&](Matrix<T> m) { return m.block(0, 0, size_, m.columns); };
      cut_power(0, f);
      product(team_, plain(u), rows(f), z);
      team_.barrier();
      add_to(u, z, -1);
      product(team_, plain(f), rows(z), across, {}, Shape::kSymmetric);
      team_.barrier();
      power_derivative(team_, terms, across, z);
      cut_power(inverse_ ? -3 : -1, f);
      product(team_, plain(f), rows(u), across);
      team_.barrier();
      add_twins(across);
      add_to(z, across, 1);
    } else {
      power_derivative(team_, terms, u, z);
    }
    change_basis(team_, reduced(), z, Basis::kOriginal);
    return z;
  }

  template <class T>
  void add_to(Matrix<T> a, Matrix<T> b, int sign) const {
    const Range mine = team_.share(a.rows);
    for (Index i = mine.begin; i < mine.end; i++)
      for (Index j = 0; j < a.columns; j += kLanes<T>) store(a[i] + j, load(a[i] + j) + T(sign) * load(b[i] + j));
    team_.barrier();
  }

  // A becomes A + A^T.
  template <class T>
  void add_twins(Matrix<T> a) const {
    constexpr Index lanes = kLanes<T>;
    for (Index top = team_.rank * lanes; top < a.rows; top += team_.size * lanes)
      for (Index j = top; j < a.columns; j += lanes) {
        alignas(64) T twins[lanes * lanes];
        transpose_block(a[j] + top, a.stride, twins, lanes);
        for (Index i = 0; i < lanes; i++) store(a[top + i] + j, load(a[top + i] + j) + load(twins + i * lanes));
        transpose_block(a[top] + j, a.stride, a[j] + top, a.stride);
      }
    team_.barrier();
  }

  template <class T>
  void write_symmetric(Matrix<T> f, const Tensor& out, double gain) const {
    write_with_twins<T>(team_, source_of(f), out,
                        [=](Index, Index, Wide entry, Wide twin) { return (entry + twin) * (gain / 2); });
  }

  const Team& team_;
  const Job& job_;
  const Operands operands_;
  const Index d_;
  const bool inverse_;
  Scratch scratch_;
  double* const memory_;
  const LiveVariables live_;
  double scale_ = 0, top_ = 0;
  Gap gap_ = {};
  int depth_ = 0;
  Index size_ = 0;  // of G
};

}  // namespace bures

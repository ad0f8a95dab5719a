// The root or the inverse root of a matrix and its gradient, by quadrature.h.
// A singular A = R^T R is B^T G B, with the definite G = R R^T and the orthonormal rows B = G^(-1/2) R.
#pragma once
#include "job.h"

namespace bures {

class DirectRoots {
 public:
  static constexpr int kInputs = 1;

  static Index state_size(const Job& job) { return 4 + std::max(Reduced::doubles(job.d), 2 * job.d * job.d); }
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
        memory_(operands.state ? operands.state + 1 : scratch_.array<double>(state_size(job))) {}

  bool forward() {
    MatrixInput input(operands_.inputs[0]);
    // No eigenvalue is larger than the least variance, so the diagonal can show that a reduction is in vain.
    for (Index j = 0; j < d_; j++)
      if (input.variance(j) < job_.root.least_share) return !job_.only_definite && singular_forward(input);
    const Matrix<double> f = scratch_.matrix<double>(d_, d_);
    input.pack(team_, f);
    if (!(input.skew <= job_.rule.skew * input.norm && input.norm <= d_ + 1 && input.norm > 0)) return false;
    scale_ = input.scale, rank_ = d_;
    reduce(team_, f, reduced());
    const bool is_resolved = survey(has_like_units(input) ? job_.root.least_even : job_.root.least_share);
    // The largest variance is 1, so an eigenvalue bounds those of the correlations from below.
    if (is_resolved &&
        (least() > 2 * job_.rule.sure || input.is_definite(team_, job_.rule, job_.rule.sure))) {
      if (least() <= job_.root.definite_cut * top_) return false;
      is_narrow(input) ? finish_definite(scratch_.matrix<float>(d_, d_)) : finish_definite(f);
      return true;
    }
    return !job_.only_definite && singular_forward(input);
  }

  void backward() {
    // Nothing in a state is trusted as a size.
    auto whole = [](double kept, Index most) { return kept >= 1 && kept <= most ? Index(kept) : most; };
    scale_ = memory_[0], top_ = memory_[1], depth_ = whole(memory_[2], kRungs), rank_ = whole(memory_[3], d_);
    is_narrow(MatrixInput(operands_.inputs[0])) ? gradient<float>() : gradient<double>();
  }

 private:
  // Below this size float32 reflections are no quicker.
  static constexpr int kSmallestNarrow = 48;

  Reduced reduced() const { return Reduced::in(memory_ + 4, rank_); }
  Source basis() const { return {{memory_ + 4 + Reduced::doubles(rank_), true, false, d_, rank_}}; }  // B^T
  const Rule& rule() const { return rule_down_to(depth_, job_.is_double ? kDouble : kSingle); }
  double least() const { return top_ * rung(depth_); }

  bool survey(double least_share) {
    const int deepest = rung_of_share(least_share);
    Census census(reduced());
    top_ = census.top, depth_ = census.depth(0, deepest);
    return depth_ <= deepest && top_ > 0;
  }

  bool has_like_units(const MatrixInput& input) const {
    for (Index j = 0; j < d_; j++)
      if (!(input.variance(j) * job_.root.even >= 1)) return false;
    return true;
  }

  // A float32 result in like units is rounded by about as much as float32 reflections would move it.
  bool is_narrow(const MatrixInput& input) const {
    return !job_.is_double && d_ >= kSmallestNarrow && rung(depth_) >= job_.root.least_narrow && has_like_units(input);
  }

  template <class T>
  void finish_definite(Matrix<T> f) {
    original_power(team_, reduced(), top_, rule(), inverse_, f);
    finish(f);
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
    write_symmetric(rank_ == d_ ? slope(g) : singular_slope(g), operands_.gradients[0], gain);
  }

  // With C = B U B^T and H the power -1/2 or -3/2 of G, it is the symmetric part of B^T (slope(C) B + 2 H (B U - C B)).
  template <class T>
  Matrix<T> singular_slope(Matrix<T> u) {
    const Source b = basis();
    const Matrix<T> turned = multiply<T>(team_, scratch_, b.flipped(), source_of(u.block(0, 0, d_, d_)));
    const Matrix<T> core = symmetric_product<T>(team_, scratch_, source_of(turned.block(0, 0, rank_, d_)), b);
    const Matrix<T> padded = scratch_.matrix<T>(rank_, d_), rows = padded.block(0, 0, rank_, padded.columns);
    const Matrix<T> h = scratch_.matrix<T>(rank_, rank_);
    pack(team_, b.flipped(), rank_, d_, padded);
    product(team_, plain(core), rows, turned, {-1, 1, turned.data});
    original_power(team_, reduced(), top_, rule(), true, h);
    Matrix<T> from = turned, to = scratch_.matrix<T>(rank_, d_);
    for (int power = 0; power < (inverse_ ? 3 : 1); power++, std::swap(from, to)) {
      team_.barrier();
      product(team_, plain(h), from.block(0, 0, rank_, from.columns), to);
    }
    add_twins(core);
    product(team_, plain(slope(core)), rows, from, {0.5, 2, from.data});
    team_.barrier();
    product(team_, transposed(rows), from.block(0, 0, rank_, from.columns), u);
    team_.barrier();
    return u;
  }

  bool singular_forward(MatrixInput& input) {
    const Factor factor{scratch_.array<double>(d_ * d_), scratch_.array<int32_t>(d_), d_};
    if (!input.is_even(job_.rule)) return false;
    const Findings found = input.plain_factor(team_, job_.rule, 1, factor);
    if (found.rank < 1 || found.rank == d_) return false;
    scale_ = input.scale, rank_ = found.rank;
    const Matrix<double> columns = transposed_copy(team_, scratch_, Source{factor.rows(rank_)});
    const Matrix<double> f = scratch_.matrix<double>(rank_, rank_), b = scratch_.matrix<double>(d_, rank_);
    reduce_gram(team_, columns, d_, f, reduced());
    if (!survey(job_.root.least_singular)) return false;
    if (inverse_ && !job_.root.inverts(least(), top_, std::sqrt(found.misfit))) return false;
    original_power(team_, reduced(), top_, rule(), true, f);
    product(team_, plain(columns), f.block(0, 0, rank_, f.columns), b);
    team_.barrier();
    unpack(team_, b, basis());
    // S = B^T R, and its inverse is B^T G^(-1/2) B.
    if (inverse_) product(team_, plain(b), f.block(0, 0, rank_, f.columns), columns);
    team_.barrier();
    const Source left = source_of(b.block(0, 0, d_, rank_)),
                 right = source_of(columns.block(0, 0, d_, rank_)).flipped();
    is_narrow(input) ? finish(symmetric_product<float>(team_, scratch_, left, right))
                     : finish(symmetric_product<double>(team_, scratch_, left, right));
    return true;
  }

  template <class T>
  void finish(Matrix<T> f) {
    write_symmetric(f, operands_.result, inverse_ ? 1 / std::sqrt(scale_) : std::sqrt(scale_));
    if (team_.leads()) memory_[0] = scale_, memory_[1] = top_, memory_[2] = depth_, memory_[3] = rank_;
  }

  // The derivative of the power of the definite matrix along a symmetric G, which is destroyed.
  template <class T>
  Matrix<T> slope(Matrix<T> g) {
    const Matrix<T> z = scratch_.matrix<T>(rank_, rank_);
    change_basis(team_, reduced(), g, Basis::kReduced);
    power_derivative(team_, {reduced(), top_, rule(), inverse_}, g, z);
    change_basis(team_, reduced(), z, Basis::kOriginal);
    return z;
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
  double scale_ = 0, top_ = 0;
  int depth_ = 0;
  Index rank_ = 0;
};

}  // namespace bures

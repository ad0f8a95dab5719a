// What a root's forward pass leaves for the backward one, and the gradient that follows from it.
// That is A = B^T G B, with orthonormal rows B, and G in reduced form. A singular G is cut at a gap in its spectrum.
#pragma once
#include "job.h"

namespace bures {

class RootState {
 public:
  static Index state_size(const Job& job) { return kHead + std::max(Reduced::doubles(job.d), 2 * job.d * job.d); }

  RootState(const Team& team, const Job& job, const Operands& operands)
      : team_(team),
        job_(job),
        operands_(operands),
        d_(job.d),
        inverse_(job.root.inverse),
        scratch_(team),
        memory_(operands.state ? operands.state + 1 : scratch_.array<double>(kHead + Reduced::doubles(d_))) {}

  void backward() {
    // Nothing in a state is trusted as a size.
    auto whole = [](double kept, Index most) { return kept >= 1 && kept <= most ? Index(kept) : most; };
    scale_ = memory_[0], top_ = memory_[1], depth_ = whole(memory_[2], kRungs), size_ = whole(memory_[3], d_);
    gap_ = {memory_[4], memory_[5]};
    memory_[6] == 1 && !job_.is_double ? gradient<float>() : gradient<double>();
  }

 protected:
  static constexpr Index kHead = 7;

  Reduced reduced() const { return Reduced::in(memory_ + kHead, size_, kRootBandedFrom); }
  Source basis() const { return {{memory_ + kHead + Reduced::doubles(size_), true, false, d_, size_}}; }  // B^T
  Accuracy accuracy() const { return job_.is_double ? kDouble : kSingle; }
  const Rule& rule() const { return rule_down_to(depth_, accuracy()); }
  double least() const { return top_ * rung(depth_); }
  bool is_cut() const { return gap_.half > 0; }

  void save(bool is_narrow) const {
    const double head[kHead] = {scale_, top_, double(depth_), double(size_), gap_.middle, gap_.half, double(is_narrow)};
    if (team_.leads()) std::copy_n(head, kHead, memory_);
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
  Gap gap_ = {};
  int depth_ = 0;
  Index size_ = 0;  // of G

 private:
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

  // The derivative of the power of G along a symmetric U, which is destroyed.
  template <class T>
  Matrix<T> slope(Matrix<T> u) {
    const Matrix<T> z = scratch_.matrix<T>(size_, size_);
    change_basis(team_, reduced(), u, Basis::kReduced);
    const Terms terms{reduced(), top_, rule(), inverse_};
    is_cut() ? cut_slope(terms, u, z) : power_derivative(team_, terms, u, z);
    change_basis(team_, reduced(), z, Basis::kOriginal);
    return z;
  }

  // With Pi = I - N^T N the upper part's projector and H its power -1/2 or -3/2, it is slope(Pi U Pi) + N^T N U H and
  // that term's transpose.
  template <class T>
  void cut_slope(const Terms& terms, Matrix<T> u, Matrix<T> z) {
    const Matrix<T> n = dropped_rows<T>(), f = scratch_.matrix<T>(size_, size_);
    const Matrix<T> along = scratch_.matrix<T>(n.rows, size_), rows = scratch_.matrix<T>(n.rows, size_);
    auto times = [&](Left<T> a, Matrix<T> b, Matrix<T> c, Blend<T> blend = {}) {
      product(team_, a, b, c, blend);
      team_.barrier();
    };
    auto add_both_ways = [&](Matrix<T> to, T sign) {
      times(transposed(n), rows, to, {sign, 0.5, to.data});
      add_twins(to);
    };
    const Source a = source_of(along), flipped = source_of(n).flipped();
    times(plain(n), u, along);
    pack(team_, a, n.rows, size_, rows);
    times(plain(multiply<T>(team_, scratch_, a, flipped)), n, rows, {-0.5, 1, rows.data});
    add_both_ways(u, -1);
    power_derivative(team_, terms, u, z);
    cut_power(inverse_ ? -3 : -1, f);
    times(plain(along), f, rows);
    add_both_ways(z, 1);
  }

  // An orthonormal basis of what is cut off. Any factor of its projector is one.
  template <class T>
  Matrix<T> dropped_rows() {
    const Matrix<double> lower = scratch_.matrix<double>(size_, size_);
    cut_power(0, lower);
    const Range mine = team_.share(size_);
    for (Index i = mine.begin; i < mine.end; i++)
      for (Index j = 0; j < lower.columns; j += kWide)
        store(lower[i] + j, (indices_from(j) == double(i) ? broadcast(1) : Wide{}) - load(lower[i] + j));
    const Factor factor{scratch_.array<double>(size_ * size_), scratch_.array<int32_t>(size_), size_};
    // What is left of a projector has a trace of at least 1, so its largest pivot is far above this.
    const Index count = std::max<Index>(cholesky(team_, lower, {0, 0.1 / size_}, factor).rank, 1);
    const Matrix<T> n = scratch_.matrix<T>(count, size_);
    return pack(team_, Source{factor.rows(count)}, count, size_, n), n;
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
};

}  // namespace bures

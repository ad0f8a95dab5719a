// The reduction of a large matrix, to a band, by kBand reflections at a time. All its long work is products.
#pragma once
#include "tridiagonal.h"

namespace bures {

// A block of reflections I - V^T Z takes V^T Y + Y^T V off A, for Y = Z A - (Z A Z^T) V / 2. One pass over A takes
// off the last block's term and forms Z A for the next. Each member repeats the work on thin matrices, which leaves
// one barrier a block.
class BandReduction {
 public:
  BandReduction(const Team& team, Matrix<double> a, const Reduced& t)
      : team_(team),
        alone_(team.alone()),
        a_(a),
        t_(t),
        size_(a.columns),
        scratch_(team),
        thin_(scratch_.matrix<double>(team.size * kThin * b, size_)),
        tall_(scratch_.matrix<double>(team.size * (2 * size_ + b), b)) {}

  void run() {
    [[maybe_unused]] const FlushSubnormals flush;
    for (Index i = 0; i < 3 * b; i++) std::fill_n(thin(kLastV, 0)[i], size_, 0.0);
    for (Index top = team_.rank * kHeight; top < size_; top += team_.size * kHeight)
      for (Index i = top; i < std::min(top + kHeight, size_); i++)
        for (Index j = top; j < i; j++) a_[i][j] = a_[j][i];
    team_.barrier();
    for (Index top = 0; top < t_.k; top += b) {
      if (top % (4 * b) == 0 && team_.all_interrupted()) return;
      reflect_panel(top);
      if (top + b >= t_.k) break;
      const Thin post = top / b % 2 ? kPost : kOtherPost;  // so that none is overwritten while it is being read
      cross_matrix(top + b, thin(post, 0));
      team_.barrier();
      form_term(top + b, post);
    }
  }

 private:
  static constexpr Index b = kBand;
  // A piece of A this high and wide stays in L1 for its three products.
  static constexpr Index kHeight = 32, kWidth = 96;
  // V lies on both sides of Y, so that one product of twice the depth makes both halves of the term.
  enum Thin { kLastV, kY, kLastVAgain, kV, kZ, kPost, kOtherPost, kThin };

  Matrix<double> thin(Thin which, Index left, int rank) const {
    return thin_.block((rank * kThin + which) * b, left, b, size_ - left);
  }
  Matrix<double> thin(Thin which, Index left) const { return thin(which, left, team_.rank); }
  Matrix<double> tall(Index top, Index rows) const { return tall_.block(team_.rank * (2 * size_ + b) + top, 0, rows, b); }
  Matrix<double> flipped(Index top) const { return tall(top, size_ - top); }
  Matrix<double> twins(Index top) const { return tall(size_ + top, size_ - top); }
  Matrix<double> small() const { return tall(2 * size_, b); }

  void take_last_term_off(Matrix<double> piece, Index top, Index left) const {
    const Matrix<double> both = thin_.block(team_.rank * kThin * b + b, left, 2 * b, piece.columns);
    product(alone_, transposed(thin(kLastV, top)), both, piece, {-1, 1, piece.data});
  }

  // The rows from `top` on become part of the band, and give V and Z.
  void reflect_panel(Index top) const {
    const Index k = t_.k, rows = std::min(b, size_ - top), next = top + b;
    const Matrix<double> v = thin(kV, 0);
    for (Index i = 0; i < rows; i++) std::copy(a_[top + i] + top, a_[top + i] + size_, v[i] + top);
    take_last_term_off(v.block(0, top, rows, size_ - top), top, top);
    for (Index i = 0; i < rows; i++) {
      const Index row = top + i, head = next + i;
      const Index rest = std::max<Index>(k - head - 1, 0);
      const Reflection reflection(head < k ? v[i][head] : 0, rest ? dot(v[i] + head + 1, v[i] + head + 1, rest) : 0);
      for (Index offset = 0; team_.leads() && row < k && offset <= b; offset++)
        t_.at(row, offset) = offset == b ? reflection.image : row + offset < k ? v[i][row + offset] : 0;
      for (Index j = top; j < size_; j += kWide) {
        store(v[i] + j, reflection.entries(load(v[i] + j), j, head));
        if (i % team_.size == team_.rank && head < k && j < k)
          store_wide(t_.reflectors[row] + j, load(v[i] + j), std::min(kWide, k - j));
      }
      for (Index other = i + 1; other < rows && head < k; other++) {
        const double along = dot(v[i] + next, v[other] + next, size_ - next);
        for (Index j = next; j < size_; j += kWide) store(v[other] + j, load(v[other] + j) - along * load(v[i] + j));
      }
    }
    if (next >= k) return;
    transpose(alone_, thin(kV, next), flipped(next));
    product(alone_, plain(thin(kV, next)), flipped(next), small());
    chain_reflections(small(), v, thin(kZ, 0), {next, size_}, false);
    transpose(alone_, thin(kZ, next), flipped(next));
  }

  // This member's share of Z A into `sums`. Rows are dealt once and for all, and walked to and fro, so that they stay
  // in one core's cache if they can.
  void cross_matrix(Index first, Matrix<double> sums) const {
    for (Index i = 0; i < b; i++) std::fill(sums[i] + first, sums[i] + size_, 0.0);
    for (Index lowest = first / kHeight, end = ceil_div(size_, kHeight), turn = lowest; turn < end; turn++) {
      const Index block = first / b % 2 ? turn : lowest + end - 1 - turn;
      const Index place = block % (2 * team_.size);  // dealt as a snake, since the rows get shorter
      if (std::min(place, 2 * team_.size - 1 - place) != team_.rank) continue;
      const Index top = std::max(block * kHeight, first), rows = std::min(block * kHeight + kHeight, size_) - top;
      const Matrix<double> below = twins(top).block(0, 0, rows, b);
      for (Index left = top, width = rows; left < size_; left += width, width = std::min(kWidth, size_ - left)) {
        const Matrix<double> piece = a_.block(top, left, rows, width), above = sums.block(0, left, b, width);
        take_last_term_off(piece, top, left);
        product(alone_, plain(thin(kZ, top)), piece, above, {1, 1, above.data});
        if (left > top)
          product(alone_, plain(piece), flipped(left).block(0, 0, width, b), below,
                  {1, double(left > top + rows), below.data});
      }
      for (Index i = 0; i < rows && top + rows < size_; i++)
        for (Index j = 0; j < b; j++) sums[j][top + i] += below[i][j];
    }
  }

  void form_term(Index first, Thin post) const {
    const Matrix<double> y = thin(kY, first), v = thin(kV, first);
    for (Index i = 0; i < b; i++)
      for (Index j = 0; j < y.columns; j += kWide) {
        Wide sum = {};
        for (int member = 0; member < team_.size; member++) sum += load(thin(post, first, member)[i] + j);
        store(y[i] + j, sum);
        for (const Thin copy : {kLastV, kLastVAgain}) store(thin(copy, first)[i] + j, load(v[i] + j));
      }
    product(alone_, plain(y), flipped(first), small());
    product(alone_, plain(small()), v, y, {-0.5, 1, y.data});
  }

  const Team team_, alone_;
  const Matrix<double> a_;
  const Reduced t_;
  const Index size_;
  Scratch scratch_;
  const Matrix<double> thin_, tall_;
};

// `a` is read in the blocks on and above its diagonal, and destroyed. Its entries are at most about 1.
inline void reduce(const Team& team, Matrix<double> a, const Reduced& t) {
  t.width == 1 ? reduce_to_tridiagonal(team, a, t) : BandReduction(team, a, t).run();
}

}  // namespace bures

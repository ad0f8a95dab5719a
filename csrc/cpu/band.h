// The reduction of a large matrix, to a band, by kBand reflections at a time. All its long work is products.
#pragma once
#include "tridiagonal.h"

namespace bures {

// A block of reflections I - V^T Z takes V^T Y + Y^T V off A, for Y = Z A - (Z A Z^T) V / 2. One pass over A takes
// off the last block's term and forms Z A for the next. Each member repeats the work on thin matrices, which leaves
// one barrier a block.
// A's lower triangle is held in tall strips, and the thin matrices transposed, so that a pass reads all in order.
class BandReduction {
 public:
  BandReduction(const Team& team, const Reduced& t)
      : team_(team),
        alone_(team.alone()),
        t_(t),
        size_(round_up(t.k, b)),
        scratch_(team),
        strips_(scratch_.array<double>(rows_before(ceil_div(size_, kWidth)) * kWidth)),
        thin_(scratch_.array<double>(team.size * kThin * b * size_)),
        panel_(own_rows(b, size_)),
        small_(own_rows(3 * b, kWidth)) {}

  void run(Matrix<double> a) {
    [[maybe_unused]] const FlushSubnormals flush;
    std::fill_n(term(0).data, 2 * b * size_, 0.0);
    for (Index left = 0; left < size_; left += kWidth) {
      if (owner(left) != team_.rank) continue;
      const Matrix<double> part = strip(left);
      pack(source_of(a).flipped(), {left, t_.k}, {left, std::min(left + kWidth, t_.k)}, part);
      for (Index i = 0; i < part.columns; i++)
        for (Index j = 0; j < i; j++) part[j][i] = part[i][j];
    }
    post_panel(0);
    for (Index top = 0; top < t_.k; top += b) {
      if (top % (8 * b) == 0 && team_.all_interrupted()) return;
      reflect_panel(top);
      if (top + b >= t_.k) break;
      cross_matrix(top + b);
      post_panel(top + b);
      form_term(top + b);
    }
  }

 private:
  static constexpr Index b = kBand;
  // A piece of a strip this high stays in L1 for its three products.
  static constexpr Index kWidth = 48, kHeight = 32;
  // What others read has two places, used by turns, so that none is overwritten while it is being read.
  enum Thin { kTerm, kV = 2, kZ, kSums, kPanel = kSums + 2, kThin = kPanel + 2 };

  Index rows_before(Index strip) const { return strip * size_ - strip * (strip - 1) / 2 * kWidth; }
  // From this entry of the diagonal to the end of its strip.
  Matrix<double> strip(Index first) const {
    const Index index = first / kWidth, skipped = first % kWidth;
    return {strips_ + (rows_before(index) + skipped) * kWidth + skipped, size_ - first,
            std::min(kWidth - skipped, size_ - first), kWidth};
  }
  int owner(Index column) const { return team_.snake(column / kWidth); }  // for good, to keep it in one core's cache

  Matrix<double> own_rows(Index rows, Index columns) {
    return scratch_.matrix<double>(team_.size * rows, columns).block(team_.rank * rows, 0, rows, columns);
  }
  Matrix<double> thin(Thin which, Index first, int rank) const {
    const Index place = rank * kThin + which + (which >= kSums ? first / b % 2 : 0);
    return {thin_ + (place * size_ + first) * b, size_ - first, b, b};
  }
  Matrix<double> thin(Thin which, Index first) const { return thin(which, first, team_.rank); }
  // The last block's V and Y, side by side.
  Matrix<double> term(Index first) const { return {thin(kTerm, 0).data + first * 2 * b, size_ - first, 2 * b, 2 * b}; }

  // Their Y over their V, which `term` multiplies to give these columns of the last block's term.
  Matrix<double> term_columns(Index first, Index width) const {
    for (Index half : {0, 1})
      transpose(alone_, term(first).block(0, (1 - half) * b, width, b), small_.block(half * b, 0, b, width));
    return small_.block(0, 0, 2 * b, width);
  }

  void post_panel(Index first) const {
    const Matrix<double> from = strip(first), to = thin(kPanel, first);
    for (Index i = 0; owner(first) == team_.rank && i < from.rows; i++) std::memcpy(to[i], from[i], b * sizeof(double));
    team_.barrier();
  }

  // The rows from `top` on become part of the band, and give V and Z.
  void reflect_panel(Index top) const {
    const Index k = t_.k, next = top + b;
    const Matrix<double> v = panel_;
    product(alone_, plain(term(top)), term_columns(top, b), thin(kV, top), {-1, 1, thin(kPanel, top, owner(top)).data});
    transpose(alone_, thin(kV, top), v.block(0, top, b, size_ - top));
    for (Index i = 0; i < b; i++) {
      const Index row = top + i, head = next + i;
      const Index rest = std::max<Index>(k - head - 1, 0);
      const Reflection reflection(head < k ? v[i][head] : 0, rest ? dot(v[i] + head + 1, v[i] + head + 1, rest) : 0);
      for (Index offset = 0; team_.leads() && row < k && offset <= b; offset++)
        t_.at(row, offset) = offset == b ? reflection.image : row + offset < k ? v[i][row + offset] : 0;
      for (Index j = top; j < size_; j += kWide) store(v[i] + j, reflection.entries(load(v[i] + j), j, head));
      if (i % team_.size == team_.rank && head < k) std::copy(v[i] + top, v[i] + k, t_.reflectors[row] + top);
      for (Index other = i + 1; other < b && head < k; other++) {
        const double along = dot(v[i] + next, v[other] + next, size_ - next);
        for (Index j = next; j < size_; j += kWide) store(v[other] + j, load(v[other] + j) - along * load(v[i] + j));
      }
    }
    if (next >= k) return;
    const Matrix<double> rows = v.block(0, next, b, size_ - next), overlaps = small_.block(0, 0, b, b);
    transpose(alone_, rows, thin(kV, next));
    product(alone_, plain(rows), thin(kV, next), overlaps);
    chain_reflections(overlaps, rows, rows, {0, rows.columns}, false);
    transpose(alone_, rows, thin(kZ, next));
  }

  // C += Sign A B for a piece. Its tiles are short, so they are compiled here, where their sizes are known.
  // Meanwhile the next piece is fetched, a cache line for each 256 multiplications.
  template <int Sign>
  BURES_INLINE static void add_product(Left<double> a, Matrix<double> right, Matrix<double> c, const double*& ahead) {
    for (Index j = 0, count; j < c.columns; j += count * kWide)
      with_constant<kTileVectors>(count = vectors_in_panel((c.columns - j) / kWide), [&](auto vectors) __attribute__((always_inline)) {
        tiles<double, vectors>(c.rows, right.rows, a, right.data + j, right.stride, c.data + j, c.stride,
                               {Sign, 1, c.data + j}, [&](Index) __attribute__((always_inline)) {
                                 for (Index line = 0; line < kTileRows * vectors * kWide * right.rows / 256; line++)
                                   __builtin_prefetch(std::exchange(ahead, ahead + 8));
                               });
      });
  }

  // This member's share of A Z^T. It walks its strips to and fro, to meet first what is still in cache.
  void cross_matrix(Index first) const {
    const Matrix<double> sums = thin(kSums, first);
    std::fill_n(sums.data, sums.rows * b, 0.0);
    for (Index lowest = first / kWidth, end = ceil_div(size_, kWidth), turn = lowest; turn < end; turn++) {
      const Index left = std::max((first / b % 2 ? turn : lowest + end - 1 - turn) * kWidth, first);
      if (owner(left) != team_.rank) continue;
      const Matrix<double> part = strip(left);
      const Index width = part.columns;
      const Matrix<double> last = term_columns(left, width), twins = small_.block(2 * b, 0, b, width);
      for (Index i = 0; i < b; i++) std::fill_n(twins[i], width, 0.0);
      for (Index i = 0, height = width; i < part.rows; i += height, height = std::min(kHeight, part.rows - i)) {
        const Matrix<double> piece = part.block(i, 0, height, width), beside = sums.block(left + i - first, 0, height, b);
        const double* ahead = part[i + height];
        add_product<-1>(plain(term(left + i)), last, piece, ahead);
        add_product<1>(plain(piece), thin(kZ, left).block(0, 0, width, b), beside, ahead);
        if (i > 0) add_product<1>(transposed(thin(kZ, left + i)), piece, twins, ahead);
      }
      for (Index i = 0; i < width; i++)
        for (Index j = 0; j < b; j++) sums[left + i - first][j] += twins[j][i];
    }
  }

  void form_term(Index first) const {
    const Matrix<double> both = term(first), y = both.block(0, b, both.rows, b), middle = small_.block(0, 0, b, b);
    for (Index i = 0; i < y.rows; i++)
      for (Index j = 0; j < b; j += kWide) {
        Wide sum = {};
        for (int member = 0; member < team_.size; member++) sum += load(thin(kSums, first, member)[i] + j);
        store(y[i] + j, sum), store(both[i] + j, load(thin(kV, first)[i] + j));
      }
    product(alone_, transposed(thin(kZ, first)), y, middle);
    product(alone_, plain(both), middle, y, {-0.5, 1, y.data});
  }

  const Team team_, alone_;
  const Reduced t_;
  const Index size_;
  Scratch scratch_;
  double *const strips_, *const thin_;
  const Matrix<double> panel_, small_;
};

// `a` is read in the blocks on and above its diagonal, and destroyed. Its entries are at most about 1.
inline void reduce(const Team& team, Matrix<double> a, const Reduced& t) {
  t.width == 1 ? reduce_to_tridiagonal(team, a, t) : BandReduction(team, t).run(a);
}

}  // namespace bures

// A symmetric matrix A that is reflected on both sides, by one block of reflections after another.
// A block I - V^T Z takes V^T Y + Y^T V off A, for Y = Z A - (Z A Z^T) V / 2. One pass over A takes off the last
// block's term and forms V A for the next. The lower triangle is held in tall strips, each of which stays with one
// member, and V and Y are held transposed, so that a pass reads everything in order.
#pragma once
#include "reduced.h"

namespace bures {

template <class T, Index b>
class Strips {
 public:
  const Index size;

  // `a` is read in its lower half, and in its diagonal blocks of kPad.
  Strips(const Team& team, Scratch& scratch, const Source& a, Index k)
      : size(round_up(k, b)),
        team_(team),
        strips_(scratch.array<T>(rows_before(ceil_div(size, kWidth)) * kWidth)),
        term_{scratch.array<T>(size * 2 * b), size, 2 * b, 2 * b},
        own_(scratch.array<T>(team.size * own_size())) {
    for (Index left = 0; left < size; left += kWidth) {
      if (!owns(left)) continue;
      pack(a, {left, k}, {left, std::min(left + kWidth, k)}, part(left, left));
      mirror(team.alone(), square(left), Half::kLower);
    }
  }

  bool owns(Index column) const { return team_.snake(column / kWidth) == team_.rank; }
  // From an entry on or below the diagonal to the end of its strip.
  Matrix<T> part(Index top, Index left) const {
    const Index index = left / kWidth, first = index * kWidth;
    return {strips_ + (rows_before(index) + top - first) * kWidth + left - first, size - top,
            std::min(first + kWidth, size) - left, kWidth};
  }

  // Where each member puts the next block's V^T, from this row on.
  Matrix<T> next_block(Index top) const { return thin(kV, top, team_.rank); }

  // Some columns from their diagonal on, as `given` holds them, with the last term off.
  void bring_up_to_date(Index first, Matrix<T> given, Matrix<T> out) const {
    if (!has_term_) return void(std::copy_n(given.data, given.rows * b, out.data));
    product(team_.alone(), plain(term_).at(first, 0), term_columns(first, b), out, {-1, 1, given.data});
  }

  // The pass, for blocks that are zero before row `first`. Columns before `from` are given up.
  void cross(Index from, Index first, bool has_next = true) {
    std::fill_n(thin(kSums, from, team_.rank).data, (size - from) * b, T{0});
    // To and fro, to meet first what is still in cache.
    for (Index lowest = from / kWidth, end = ceil_div(size, kWidth), turn = lowest; turn < end; turn++) {
      const Index start = (first / b % 2 ? turn : lowest + end - 1 - turn) * kWidth;
      const Index left = std::max(start, from), split = std::clamp(first, left, std::min(start + kWidth, size));
      if (!owns(left)) continue;
      if (left < split) cross_columns(first, {left, split}, has_next);
      if (split == std::min(start + kWidth, size)) continue;
      // Until now, these columns may have been updated below the diagonal only.
      if (split == first) mirror(team_.alone(), square(split), Half::kLower);
      cross_columns(split, {split, std::min(start + kWidth, size)}, has_next);
    }
    team_.barrier();
  }

  // After the pass, members take rows of V^T and Y^T. The block's first reflection acts first, unless `is_reversed`.
  void form_term(Index from, Index first, bool is_reversed) {
    const Team alone = team_.alone();
    const Range share = team_.share(size - from, b);
    const Index top = from + share.begin, count = share.size();
    const Matrix<T> pair{thin(kPair, 0, team_.rank).data, count, 2 * b, 2 * b};
    for (Index i = 0; i < count; i++)
      for (Index j = 0; j < b; j += kLanes<T>) {
        Vec<T> sum = {};
        for (int member = 0; member < team_.size; member++) sum += load(thin(kSums, top, member)[i] + j);
        const Vec<T> v = top + i < first ? Vec<T>{} : load(next_block(top)[i] + j);
        store(pair[i] + j, v), store(pair[i] + b + j, sum), store(term_[top + i] + j, v);
      }
    const Matrix<T> partial = small(kPartial, b, 2 * b, team_.rank), both = small(kColumns, b, 2 * b, team_.rank);
    const Index zeros = std::clamp<Index>(first - top, 0, count);
    for (Index i = 0; i < b; i++) std::fill_n(partial[i], 2 * b, T{0});
    product(alone, transposed(pair).at(0, zeros), pair.block(zeros, 0, count - zeros, 2 * b), partial);
    team_.barrier();
    for (Index i = 0; i < b; i++)
      for (Index j = 0; j < 2 * b; j += kLanes<T>) {
        Vec<T> sum = {};
        for (int member = 0; member < team_.size; member++) sum += load(small(kPartial, b, 2 * b, member)[i] + j);
        store(both[i] + j, sum);
      }
    // With Z = C V and S = V A, Y^T is S^T C^T - V^T (C S V^T C^T) / 2.
    const Matrix<T> overlaps = both.block(0, 0, b, b), chain = small(kTwins, b, 2 * b, team_.rank);
    for (Index i = 0; i < b; i++)
      for (Index j = 0; j < b; j++) chain[i][j] = i == j, chain[i][b + j] = both[i][b + j];
    chain_reflections(overlaps, chain, chain, {0, 2 * b}, is_reversed);
    const Matrix<T> mix = small(kColumns, 2 * b, b, team_.rank);
    transpose(alone, chain.block(0, 0, b, b), mix.block(b, 0, b, b));
    product(alone, plain(chain).at(0, b), mix.block(b, 0, b, b), mix.block(0, 0, b, b), {-0.5});
    product(alone, plain(pair), mix, term_.block(top, b, count, b));
    has_term_ = true;
    team_.barrier();
  }

  // The whole matrix, once a last pass has taken the last term off.
  void write(Matrix<T> a) const {
    for (Index left = 0; left < a.columns; left += kWidth)
      for (Index i = left; i < a.rows && owns(left); i++)
        std::copy_n(part(i, left).data, std::min(kWidth, a.columns - left), a[i] + left);
    team_.barrier();
    mirror(team_, a, Half::kLower);
  }

 private:
  // A piece of a strip this high stays in L1 for its three products.
  static constexpr Index kWidth = 384 / sizeof(T), kHeight = 32;
  enum Thin { kV, kSums, kPair, kThin = kPair + 2 };
  enum Small { kColumns, kTwins = 2, kPartial, kSmall };

  Index rows_before(Index strip) const { return strip * size - strip * (strip - 1) / 2 * kWidth; }
  Matrix<T> square(Index first) const {
    const Matrix<T> columns = part(first, first);
    return columns.block(0, 0, columns.columns, columns.columns);
  }

  Index own_size() const { return (kThin * size + kSmall * kWidth) * b; }
  Matrix<T> thin(Thin which, Index top, int rank) const {
    return {own_ + rank * own_size() + (which * size + top) * b, size - top, b, b};
  }
  Matrix<T> small(Small which, Index rows, Index columns, int rank) const {
    return {thin(kThin, 0, rank).data + which * b * kWidth, rows, columns, kWidth};
  }

  // Their Y over their V, which `term_` multiplies to give these columns of the last term.
  Matrix<T> term_columns(Index first, Index width) const {
    const Matrix<T> both = small(kColumns, 2 * b, width, team_.rank);
    for (Index half : {0, 1})
      transpose(team_.alone(), term_.block(first, (1 - half) * b, width, b), both.block(half * b, 0, b, width));
    return both;
  }

  // Columns of one strip, from row `top` on. If they lie before it, their own V is zero.
  void cross_columns(Index top, Range columns, bool has_next) const {
    const Index left = columns.begin, width = columns.size();
    const bool is_reflected = left == top;
    const Matrix<T> last = has_term_ ? term_columns(left, width) : Matrix<T>{};
    const Matrix<T> twins = small(kTwins, b, width, team_.rank);
    for (Index i = 0; i < b; i++) std::fill_n(twins[i], width, T{0});
    for (Index i = top, height; i < size; i += height) {
      height = i == left ? width : std::min(kHeight, size - i);
      const Matrix<T> piece = part(i, left).block(0, 0, height, width);
      const T* ahead = piece[height];
      if (has_term_ && is_reflected) add_product<-1>(plain(term_).at(i, 0), last, piece, ahead);
      if (has_term_ && !is_reflected) add_product<-1>(plain(term_).at(i, 0), last.block(0, 0, b, width), piece, ahead);
      if (has_next && is_reflected)
        add_product<1>(plain(piece), next_block(left).block(0, 0, width, b),
                       thin(kSums, i, team_.rank).block(0, 0, height, b), ahead);
      if (has_next && i > left) add_product<1>(transposed(next_block(i)), piece, twins, ahead);
    }
    const Matrix<T> sums = thin(kSums, left, team_.rank), flipped = thin(kPair, 0, team_.rank).block(0, 0, width, b);
    transpose(team_.alone(), twins, flipped);
    for (Index j = 0; j < width * b; j += kLanes<T>) store(sums.data + j, load(sums.data + j) + load(flipped.data + j));
  }

  // C += Sign A B for a piece. Its tiles are short, so they are compiled here, where their sizes are known.
  // Meanwhile they fetch the next piece.
  template <int Sign>
  BURES_INLINE static void add_product(Left<T> a, Matrix<T> right, Matrix<T> c, const T*& ahead) {
    constexpr Index lanes = kLanes<T>, line = 64 / sizeof(T);
    for (Index j = 0, count; j < c.columns; j += count * lanes)
      with_constant<kTileVectors>(count = vectors_in_panel((c.columns - j) / lanes), [&](auto vectors) BURES_LAMBDA {
        tiles<T, vectors>(c.rows, right.rows, a, right.data + j, right.stride, c.data + j, c.stride,
                          {Sign, 1, c.data + j}, [&](Index) BURES_LAMBDA {
                            for (Index n = kTileRows * vectors * lanes * right.rows / (4 * b * line); n > 0; n--)
                              __builtin_prefetch(std::exchange(ahead, ahead + line));
                          });
      });
  }

  const Team team_;
  T* const strips_;
  const Matrix<T> term_;  // the last block's V^T and Y^T, side by side
  T* const own_;
  bool has_term_ = false;
};

}  // namespace bures

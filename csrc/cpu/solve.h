// Back substitution with a pivoted factor. Members take strips of columns.
#pragma once
#include "triangles.h"

namespace bures {

class Substitution {
 public:
  static constexpr Index kStrip = 96;

  Substitution(const Team& team, Scratch& scratch, Factor factor)
      : alone_(team.alone()), rank_(factor.rank()), u_(scratch.matrix<double>(rank_, rank_)) {
    pack_triangle(team, factor, u_);
  }

  // The rows from `first` on of W become those of U^-1 W, for the triangle U.
  void solve(Matrix<double> w, Index first = 0) const {
    for (Index end = u_.rows, top; end > first; end = top) {
      top = std::max((end - 1) / kStrip * kStrip, first);
      take_off(w, {top, end}, rank_);
      for (Index tile = end - kPad<double>; tile >= top; tile -= kPad<double>) {
        const Index below = std::min(tile + kPad<double>, rank_);
        take_off(w, {tile, tile + kPad<double>}, std::min(end, rank_));
        for (Index i = below - 1; i >= tile; i--) {
          const double reciprocal = 1 / u_[i][i];
          for (Index j = 0; j < w.columns; j += kWide) {
            Wide v = load(w[i] + j);
            for (Index known = below - 1; known > i; known--) v -= u_[i][known] * load(w[known] + j);
            store(w[i] + j, v * reciprocal);
          }
        }
      }
    }
  }

  // U^-1 F U^-T for a symmetric F, which is destroyed.
  void sandwich(const Team& team, Matrix<double> f, Matrix<double> out) const {
    const Range mine = team.share(f.columns, kPad<double>);
    for (Index left = mine.begin; left < mine.end && !team.interrupted(); left += kStrip)
      solve(f.block(0, left, f.rows, std::min(kStrip, mine.end - left)));
    team.barrier();
    transpose(team, f, out);
    const Index width = std::clamp<Index>(f.columns / 8 / 24 * 24, 24, kStrip);
    for (Index left = 0; left < f.columns && !team.interrupted(); left += width)
      if (team.snake(left / width) == team.rank)
        solve(out.block(0, left, f.rows, std::min(width, f.columns - left)), left);
    team.barrier();
    mirror(team, out, Half::kLower);
  }

 private:
  // Takes off these rows what the solved ones below them contribute, down to `end`.
  void take_off(Matrix<double> w, Range rows, Index end) const {
    if (rows.end >= end) return;
    product(alone_, plain(u_).at(rows.begin, rows.end), w.block(rows.end, 0, end - rows.end, w.columns),
            w.block(rows.begin, 0, rows.size(), w.columns), {-1, 1, w[rows.begin]});
  }

  const Team alone_;
  const Index rank_;
  const Matrix<double> u_;
};

// R W = B. The rows of W that belong to no pivot are zero.
inline void solve(const Team& team, Factor factor, const Source& b, Index width, double* out) {
  constexpr Index strip = Substitution::kStrip;
  const Index rank = factor.rank();
  Scratch scratch(team);
  if (rank < factor.d) fill(team, {out, true, false, factor.d, width}, 0);
  const Substitution substitution(team, scratch, factor);
  team.guarded([&] {
    Scratch own(team.alone());
    const Range mine = team.share(width, kPad<double>);
    const Matrix<double> buffer = own.matrix<double>(rank, std::min(strip, mine.size()));
    for (Index left = mine.begin; left < mine.end && !team.interrupted(); left += strip) {
      const Index count = std::min(strip, mine.end - left);
      const Matrix<double> w = buffer.block(0, 0, buffer.rows, round_up(count, kPad<double>));
      pack_stored(b, {0, rank}, {left, left + count}, w);
      substitution.solve(w);
      for (Index i = 0; i < rank; i++) std::copy_n(w[i], count, out + factor.pivots[i] * width + left);
    }
  });
}

// P R for the other side's R, or P^T R for side 1, in the rows up to this side's rank.
inline Matrix<double> align(const Team& team, Scratch& scratch, const Tensor& p, int side, Factor own, Factor other) {
  const Index rows = std::max<Index>(own.rank(), 1), depth = std::max<Index>(other.rank(), 1);
  const Source turn{{p.data, true, side == 1, side ? depth : rows, side ? rows : depth}, p.columns};
  return multiply<double>(team, scratch, turn, Source{other.rows(depth)});
}

}  // namespace bures

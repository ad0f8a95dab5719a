// M = X Y^T for the unit rows of two batches, whose statistics it finds on the way.
#pragma once
#include "batch.h"
#include "multiply.h"

namespace bures {

// Reads float32 batches once: each piece of columns is prepared just before it is multiplied. The rows' lengths are
// known only at the end, so M is scaled then. False if a float32 sum of unscaled rows may have left its range.
inline bool multiply_unprepared(const Team& team, const Batch& x, const Batch& y, Matrix<double> m) {
  const Index p = x.values.rows, k = y.values.rows;
  Scratch scratch(team);
  const Matrix<double> squares = scratch.matrix<double>(team.size, p + k);
  double *own = squares[team.rank], *scales = scratch.array<double>(m.rows + m.columns);
  std::fill_n(own, p + k, 0.0);
  const Matrix<float> unscaled =
      multiply<float>(team, scratch, centred_rows(x), centred_rows(y).flipped(), Shape::kFull, [&](Range columns) {
        prepare_columns<kPackDepth>(x, columns, own), prepare_columns<kPackDepth>(y, columns, own + p);
      });
  bool is_plain = true;
  if (team.leads()) {
    std::fill_n(scales, m.rows + m.columns, 0.0);
    for (const Batch* side : {&x, &y}) {
      const Index n = side->values.rows;
      for (Index i = 0; i < n; i++) {
        double sum = 0;
        for (int member = 0; member < team.size; member++) sum += squares[member][(side == &y) * p + i];
        side->norms[i] = std::sqrt(sum);
        is_plain &= sum == 0 || (sum > 1e-20 && sum < 1e30);
      }
      sum_trace(*side);
      const double shrink = reciprocal_or_zero(std::sqrt(*side->trace));
      for (Index i = 0; i < n; i++) scales[(side == &y) * m.rows + i] = side->row_scale(i) * shrink;
    }
  }
  if (!team.from_leader(is_plain)) return false;
  const Range mine = team.share(m.rows, kPad<double>);
  for (Index i = mine.begin; i < mine.end; i++)
    for (Index j = 0; j < m.columns; j += kWide)
      store(m[i] + j, load_wide(unscaled[i] + j) * scales[i] * load(scales + m.rows + j));
  return true;
}

// The sums are float32 if `is_narrow`. With `apart`, the sides are prepared on a thread each.
inline Matrix<double> cross_product(const Team& team, Scratch& scratch, const Batch& x, const Batch& y, bool is_narrow,
                                    bool apart) {
  const Index p = x.values.rows, k = y.values.rows;
  const Matrix<double> m = is_narrow ? scratch.matrix<double>(p, k) : Matrix<double>{};
  const bool is_one_block = std::max(p, k) <= kResultBlock;
  if (is_narrow && is_one_block && multiply_unprepared(team, x, y, m)) return m;
  prepare_both(team, x, y, apart);
  const Source left = unit_rows(team, scratch, x), right = unit_rows(team, scratch, y).flipped();
  if (!is_narrow) return multiply<double>(team, scratch, left, right);
  Scratch narrow(team);
  return pack(team, source_of(multiply<float>(team, narrow, left, right)), p, k, m), m;
}

}  // namespace bures

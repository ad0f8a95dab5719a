// A batch added to running moments, in place. The terms are those of statistics/moments.py.
#pragma once
#include "batch.h"
#include "product.h"

namespace bures {

struct Tally {
  double *count, *origin, *offset, *scatter;
};

// False, with nothing changed, if the result would not be finite. Only the scatter's upper triangle is kept.
inline bool accumulate(const Team& team, const Tensor& batch, Tally tally) {
  const Index n = batch.rows, d = batch.columns, most = 128, strip = 2 * kPad<double>;
  double *origin = tally.origin, *offset = tally.offset, *scatter = tally.scatter;
  const double before = *tally.count, count = before + n;
  Scratch scratch(team);
  const Matrix<double> rows = scratch.matrix<double>(std::min(n, most), d),
                       sums = scratch.matrix<double>(team.size * strip, d);
  double *centre = scratch.array<double>(2 * rows.columns + team.size), *gap = centre + rows.columns,
         *poison = gap + rows.columns;
  const Range columns = team.share(d, kPad<double>);
  auto for_columns = [&](auto body) __attribute__((always_inline)) {
    for_wides(columns.size(),
              [&](Index j, auto lanes) __attribute__((always_inline)) { body(columns.begin + j, lanes); });
  };
  bool is_finite = true;
  batch.visit([&](const auto* data) {
    auto shifted = [&](Index i, Index j, auto lanes) {
      return load_wide(data + i * d + j, lanes) - (before ? load_wide(origin + j, lanes) : load_wide(data + j, lanes));
    };
    for_columns([&](Index j, auto) { store(gap + j, Wide{}), store(centre + j, Wide{}); });
    for (Index i = 0; i < n; i++)
      for_columns([&](Index j, auto lanes) {
        const Wide v = shifted(i, j, lanes) - load_wide(offset + j, lanes);
        store(gap + j, load(gap + j) + v), store(centre + j, load(centre + j) + v * v);
      });
    poison[team.rank] = 0;
    for (Index j = columns.begin; j < columns.end; j++) {
      poison[team.rank] += (centre[j] + scatter[j * d + j]) * 2 * 0;
      gap[j] /= n;
      // About this point the batch's scatter also holds the term for the gap between the two means.
      centre[j] = offset[j] + gap[j] * (1 - std::sqrt(before / count));
    }
    team.barrier();
    if (!(is_finite = std::all_of(poison, poison + team.size, [](double sum) { return sum == 0; }))) return;
    for (Index first = 0; first < n; first += most) {
      const Index depth = std::min(most, n - first);
      for (Index i = 0; i < depth; i++) {
        if (columns.end == d) std::fill(rows[i] + std::max(columns.begin, d), rows[i] + rows.columns, 0.0);
        for_columns([&](Index j, auto lanes) {
          store(rows[i] + j, shifted(first + i, j, lanes) - load_wide(centre + j, lanes));
        });
      }
      team.barrier();
      for (Index top = team.rank * strip; top < d; top += team.size * strip) {
        const Index height = std::min(strip, rows.columns - top), width = rows.columns - top;
        const Matrix<double> sum = sums.block(team.rank * strip, 0, height, width);
        product(team.alone(), transposed(rows).at(top, 0), rows.block(0, top, depth, width), sum);
        for (Index i = 0; i < std::min(height, d - top); i++) {
          double* out = scatter + (top + i) * d + top;
          for_wides(d - top, [&](Index j, auto lanes) {
            store_wide(out + j, load_wide(out + j, lanes) + load(sum[i] + j), lanes);
          });
        }
      }
      team.barrier();
    }
    for (Index j = columns.begin; j < columns.end; j++)
      offset[j] += gap[j] * (n / count), origin[j] = before ? origin[j] : data[j];
  });
  if (is_finite && team.leads()) *tally.count = count;
  return is_finite;
}

}  // namespace bures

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
                       sums = scratch.matrix_each<double>(strip, d);
  double *centre = scratch.array<double>(2 * rows.columns + team.size), *gap = centre + rows.columns,
         *poison = gap + rows.columns;
  const Range columns = team.share(d, kPad<double>);
  auto for_columns = [&](auto body) __attribute__((always_inline)) {
    for_wides(columns.size(),
              [&](Index j, auto lanes) __attribute__((always_inline)) { body(columns.begin + j, lanes); });
  };
  bool is_finite = true;
  batch.visit([&](const auto* data) {
    // Calls body(j, lanes, rows, shifted) a few rows at a time, so that a column's terms stay in registers.
    auto for_blocks = [&](Index begin, Index end, auto body) __attribute__((always_inline)) {
      for (Index top = begin; top < end; top += 16)
        for_columns([&](Index j, auto lanes) __attribute__((always_inline)) {
          const Wide zero = before ? load_wide(origin + j, lanes) : load_wide(data + j, lanes);
          body(j, lanes, Range{top, std::min(top + 16, end)},
               [&](Index i) { return load_wide(data + i * d + j, lanes) - zero; });
        });
    };
    for_columns([&](Index j, auto) { store(gap + j, Wide{}), store(centre + j, Wide{}); });
    for_blocks(0, n, [&](Index j, auto lanes, Range block, auto shifted) {
      const Wide mean = load_wide(offset + j, lanes);
      Wide sum = {}, squares = {};
      for (Index i = block.begin; i < block.end; i++) {
        const Wide v = shifted(i) - mean;
        sum += v, squares += v * v;
      }
      store(gap + j, load(gap + j) + sum), store(centre + j, load(centre + j) + squares);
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
      for (Index i = 0; i < depth && columns.end == d; i++) std::fill(rows[i] + d, rows[i] + rows.columns, 0.0);
      for_blocks(first, first + depth, [&](Index j, auto lanes, Range block, auto shifted) {
        const Wide middle = load_wide(centre + j, lanes);
        for (Index i = block.begin; i < block.end; i++) store(rows[i - first] + j, shifted(i) - middle);
      });
      team.barrier();
      for (Index top = team.rank * strip; top < d; top += team.size * strip) {
        const Index height = std::min(strip, rows.columns - top), width = rows.columns - top;
        const bool is_whole = d == rows.columns;  // if not, a product's padding would run past the scatter's rows
        const Matrix<double> sum =
            is_whole ? Matrix<double>{scatter + top * d + top, height, width, d} : sums.block(0, 0, height, width);
        product(team.alone(), transposed(rows).at(top, 0), rows.block(0, top, depth, width), sum,
                {1, double(is_whole), sum.data});
        for (Index i = 0; !is_whole && i < std::min(height, d - top); i++) {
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

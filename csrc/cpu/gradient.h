// The backward product, with the derivatives of normalisation and centring in its epilogue (Backend.pull_back).
#pragma once
#include "batch.h"
#include "multiply.h"

namespace bures {

// Before centring, a row of the gradient is along * (values - mean) + across * H.
struct RowRule {
  double along, across;
};

class PullBack {
 public:
  // With `means`, the distance also holds the squared distance between the column means.
  PullBack(const Batch& own, const Batch& other, double upstream, bool means = false)
      : own_(own),
        other_(other),
        gain_(2 * std::sqrt(own.weight) * upstream),
        own_size_(own.size()),
        other_size_(other.size()),
        shrink_(reciprocal_or_zero(std::sqrt(*own.trace))),
        pull_(means ? 2 * upstream : 0) {}

  // `overlap` is the inner product of row i of H with unit row i.
  RowRule rule(Index i, double overlap) const {
    const double scale = own_.row_scale(i), across = -gain_ * other_size_;
    const bool on_sphere = own_.eps != 0 && own_.norms[i] > own_.eps;
    const double radial = on_sphere ? -across * overlap * *own_.trace : gain_ * own_size_;
    return {radial * shrink_ * scale, across};
  }

  // Writes `columns` of row i from the same columns of H, and adds them to `sums`.
  template <class T, class H>
  BURES_INLINE void write(Index i, Range columns, RowRule rule, const H* h, T* out, double* sums) const {
    const Index start = i * own_.values.columns + columns.begin;
    const auto entries = own_.row(static_cast<const T*>(own_.values.data), i, columns.begin);
    const double scale = own_.row_scale(i);
    for_wides(columns.size(), [=](Index j, auto n) {
      const Wide g = (rule.along * entries(j, n) + rule.across * load_wide(h + j)) * scale;
      store_wide(out + start + j, g, n);
      store(sums + j, load(sums + j) + g);
    });
  }

  // Takes the column means off `rows`. `means` is room for them.
  template <class T>
  void center(Range rows, Range columns, const double* sums, T* means, T* out) const {
    if (!own_.center) return;
    const double share = 1.0 / own_.values.rows;
    for (Index j = 0; j < columns.size(); j++) {
      const double gap = pull_ == 0 ? 0 : own_.beyond(other_, columns.begin + j);
      means[j] = static_cast<T>((sums[j] - pull_ * gap) * share);
    }
    for (Index i = rows.end; i-- > rows.begin;) {
      T* __restrict row = out + i * own_.values.columns + columns.begin;
      for (Index j = 0; j < columns.size(); j++) row[j] -= means[j];
    }
  }

 private:
  const Batch own_, other_;
  const double gain_, own_size_, other_size_, shrink_, pull_;
};

// The inner products of the rows of P and M, as the flag of P shows both. They are those of H with the unit rows.
template <class T>
void row_overlaps(const Team& team, const Tensor& p, const T* m, Index m_stride, double* overlaps) {
  const Range mine = team.share(p.height(), kWide);
  p.visit([&](const auto* data) {
    if (!p.is_transposed) {
      for (Index i = mine.begin; i < mine.end; i++)
        overlaps[i] = dot(data + i * p.columns, m + i * m_stride, p.columns);
      return;
    }
    std::fill(overlaps + mine.begin, overlaps + mine.end, 0.0);
    for (Index k = 0; k < p.rows; k++)
      for (Index i = mine.begin; i < mine.end; i++)
        overlaps[i] += double(data[k * p.columns + i]) * m[k * m_stride + i];
  });
  team.barrier();
}

// H = P (other's unit rows). Members take strips of columns, each finished while it is in L2.
template <class T>
void kernel_gradient(const Team& team, const PullBack& pull_back, const Batch& own, const Batch& other, const Tensor& p,
                     const double* overlaps, T* out) {
  const Index n = own.values.rows, depth = other.values.rows, d = own.values.columns;
  Scratch scratch(team);
  const Source others = unit_rows(team, scratch, other);
  RowRule* rules = scratch.array<RowRule>(n);
  const Range rows = team.share(n, 8);
  for (Index i = rows.begin; i < rows.end; i++) rules[i] = pull_back.rule(i, own.eps == 0 ? 0 : overlaps[i]);
  const Matrix<T> left = scratch.matrix<T>(n, depth);
  pack(team, Source{p}, n, depth, left);

  team.guarded([&] {
    const Team alone = team.alone();
    Scratch mine(alone);
    constexpr Index panel = kTileVectors * kPad<T>, strip_bytes = 384 << 10;
    const Range columns = team.share(d, 16);
    const Index fitting = std::clamp<Index>(strip_bytes / sizeof(T) / (n + depth), 192, 384) / panel * panel;
    const Index width = std::min(fitting, columns.size());
    const Matrix<T> right = mine.matrix<T>(depth, width), h = mine.matrix<T>(n, width);
    double* sums = mine.array<double>(h.columns);
    T* means = mine.array<T>(h.columns);
    for (Index first = columns.begin; first < columns.end && !team.interrupted(); first += width) {
      const Range strip{first, std::min(first + width, columns.end)};
      const Index padded = round_up(strip.size(), kPad<T>);
      pack_stored(others, {0, depth}, strip, right.block(0, 0, depth, padded));
      Ahead ahead;
      want(ahead, others, {0, depth}, {strip.end, std::min(strip.end + width, columns.end)});
      product(alone, plain(left), right.block(0, 0, depth, padded), h.block(0, 0, h.rows, padded), {}, Shape::kFull,
              &ahead);
      std::fill_n(sums, padded, 0.0);
      for (Index i = 0; i < n; i++) {
        if (i + kPrefetchRows < n) {
          prefetch_row(static_cast<const T*>(own.values.data) + (i + kPrefetchRows) * d + first, strip.size());
          prefetch_row(out + (i + kPrefetchRows) * d + first, strip.size());
        }
        pull_back.write(i, strip, rules[i], h[i], out, sums);
      }
      pull_back.center({0, n}, strip, sums, means, out);
    }
  });
}

// H = (own unit rows) T, multiplied as `Sum`. Members take blocks of rows.
template <class Sum = double, class T>
void feature_gradient(const Team& team, const PullBack& pull_back, const Batch& own, const Tensor& transport, T* out) {
  const Index n = own.values.rows, d = own.values.columns;
  Scratch scratch(team);
  const Source units = unit_rows(team, scratch, own);
  const Matrix<Sum> t = scratch.matrix<Sum>(d, d);
  const Matrix<double> sums = scratch.matrix<double>(team.size, d);
  pack(team, Source{transport}, d, d, t);
  const Range rows = team.share(n);
  std::fill_n(sums[team.rank], sums.columns, 0.0);
  team.guarded([&] {
    const Team alone = team.alone();
    Scratch mine(alone);
    const Index height = std::min<Index>(rows.size(), 128);
    const Matrix<Sum> unit = mine.matrix<Sum>(height, d), h = mine.matrix<Sum>(height, d);
    for (Index top = rows.begin; top < rows.end && !team.interrupted(); top += height) {
      const Index count = std::min(height, rows.end - top), padded = round_up(count, kTileRows);
      pack_stored(units, {top, top + count}, {0, d}, unit.block(0, 0, padded, unit.columns));
      product(alone, plain(unit), t.block(0, 0, d, t.columns), h.block(0, 0, padded, h.columns));
      for (Index i = 0; i < count; i++) {
        const RowRule rule = pull_back.rule(top + i, dot(unit[i], h[i], h.columns));
        pull_back.write(top + i, {0, d}, rule, h[i], out, sums[team.rank]);
      }
    }
  });
  team.barrier();
  const Range columns = team.share(d, 8);
  for (int member = 1; member < team.size; member++)
    for (Index j = columns.begin; j < columns.end; j++) sums[0][j] += sums[member][j];
  T* means = scratch.array<T>(team.size * d);  // its barrier also completes the sums
  pull_back.center(rows, {0, d}, sums[0], means + team.rank * d, out);
}

}  // namespace bures

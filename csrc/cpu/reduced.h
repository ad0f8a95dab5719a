// A = Q T Q^T, where T is a narrow band and Q a product of Householder reflections.
// With quadrature.h this gives a function of a symmetric matrix for 10 k^3 / 3 operations, and no eigenvectors.
#pragma once
#include "multiply.h"

namespace bures {

// A tridiagonal T is the cheapest to work with, but the way to it crosses the matrix once a column. From this size
// on the matrix has left the near caches, and a wider band is reached sooner.
constexpr Index kBand = 8;
// A reduction in float32 needs a band of whole vectors too. It keeps no reflectors, and so gives only eigenvalues.
constexpr Index kNarrowBand = 16;
// A root does more with T afterwards, above all where it cuts its spectrum.
constexpr Index kBandedFrom = 832, kRootBandedFrom = 1400;

// Q = H(0) H(1) ..., where H(i) = I - v v^T for row i of `reflectors`. That row is zero before column i + width, and
// is stored from the block of kPad that holds its diagonal.
struct Reduced {
  Index k, width;
  double* diagonals;
  Matrix<double> reflectors;

  // T[i, i + offset], which is 0 past the last column.
  double& at(Index i, Index offset) const { return diagonals[offset * k + i]; }

  static constexpr Index doubles(Index k) { return k * (k + 2); }
  static Reduced in(double* memory, Index k, Index banded_from) {
    const Index width = k < banded_from ? 1 : kBand;
    return {k, width, memory, {memory + (width + 1) * k, k - width + 1, k, k}};
  }

  // Calls body with the width as a constant.
  template <class Body>
  BURES_INLINE auto with_width(Body body) const {
    return width == 1 ? body(std::integral_constant<int, 1>{}) : body(std::integral_constant<int, kBand>{});
  }
  template <class Body>
  BURES_INLINE auto with_any_width(Body body) const {
    return width == kNarrowBand ? body(std::integral_constant<int, kNarrowBand>{}) : with_width(body);
  }
};

// The reflection that takes a vector to `image` times its first axis. Its v is `scale` times the vector, with
// `image` taken off the first entry. `rest` is the sum of the other entries' squares.
struct Reflection {
  double image, scale;

  Reflection(double head, double rest) {
    const bool reflects = rest > 1e-280;
    image = reflects ? -std::copysign(std::sqrt(head * head + rest), head) : head;
    scale = reflects ? 1 / std::sqrt(image * (image - head)) : 0;
  }

  // Entries j... of v, from those of a vector that begins at column `head`.
  BURES_INLINE Wide entries(Wide vector, Index j, double head) const {
    const Wide columns = indices_from(j);
    return columns < head ? Wide{} : (columns > head ? vector : vector - image) * scale;
  }
};

// Reflections in a row are I - V^T Z. This turns the rows of V into those of Z, given V V^T. The same turns V X into
// Z X. The first row's reflection acts first, unless `is_reversed`.
template <class T>
void chain_reflections(Matrix<T> overlaps, Matrix<T> from, Matrix<T> to, Range columns, bool is_reversed) {
  constexpr Index lanes = kLanes<T>;
  // Eight vectors at a time, since each sum is one chain.
  for (Index j = columns.begin; j < columns.end; j += 8 * lanes)
    with_constant<8>(ceil_div(columns.end - j, lanes), [&](auto vectors) {
      for (Index done = 0, b = from.rows; done < b; done++) {
        const Index i = is_reversed ? b - 1 - done : done, known = is_reversed ? i + 1 : 0;
        Vec<T> sums[vectors];
        for (int v = 0; v < vectors; v++) sums[v] = load(from[i] + j + v * lanes);
        for (Index other = known; other < known + done; other++)
          for (int v = 0; v < vectors; v++) sums[v] -= overlaps[i][other] * load(to[other] + j + v * lanes);
        for (int v = 0; v < vectors; v++) store(to[i] + j + v * lanes, sums[v]);
      }
    });
}

}  // namespace bures

// T + s = L D L^T for a band T, with a different shift s in each lane.
#pragma once
#include "reduced.h"

namespace bures {

// A number that depends on the c of c T + s, with its slope at c = 1.
struct Sloped {
  Wide value, slope;

  BURES_INLINE Sloped operator+(Sloped b) const { return {value + b.value, slope + b.slope}; }
  BURES_INLINE Sloped operator+(Wide b) const { return {value + b, slope}; }
  BURES_INLINE Sloped operator-(Sloped b) const { return {value - b.value, slope - b.slope}; }
  BURES_INLINE Sloped operator*(Sloped b) const { return {value * b.value, value * b.slope + slope * b.value}; }
};

// Goes down T a row at a time: `pivot` gives D's entry, and `advance` takes the row off those below it.
template <int Width, class Number = Wide>
class Pivots {
 public:
  Number row[Width + 1];  // of D L^T, from the diagonal on

  BURES_INLINE Number pivot(const Reduced& t, Index i, Wide shift) {
    for (int j = 0; j <= Width; j++) {
      if constexpr (std::is_same_v<Number, Sloped>)
        row[j] = {broadcast(t.at(i, j)), broadcast(t.at(i, j))};
      else
        row[j] = broadcast(t.at(i, j));
    }
    row[0] = row[0] + shift;
    for (int j = 0; j < Width; j++) row[j] = row[j] - taken_[0][j];
    return row[0];
  }

  BURES_INLINE void advance(Number reciprocal) {
    for (int i = 0; i < Width; i++) {
      for (int j = i; j + 1 < Width; j++) taken_[i][j] = taken_[i + 1][j + 1] + row[i + 1] * reciprocal * row[j + 1];
      taken_[i][Width - 1] = row[i + 1] * row[Width] * reciprocal;
    }
  }

 private:
  Number taken_[Width][Width] = {};  // what the rows so far take off the next ones
};

}  // namespace bures

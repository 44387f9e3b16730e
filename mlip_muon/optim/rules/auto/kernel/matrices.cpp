// Small dense matrices in vector registers. `__init__.py` defines `Real` and the constants.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <numeric>
#include <type_traits>
#include <vector>

#ifdef __AVX512F__
constexpr int BYTES = 64, TALL = 8;  // of a vector; the rows of a product that its registers hold
#else
constexpr int BYTES = 32, TALL = 6;
#endif
constexpr int LANES = BYTES / sizeof(Real);
using Index = int64_t;
template <int N> struct Vector { typedef Real type __attribute__((vector_size(N * sizeof(Real)))); };
template <> struct Vector<1> { using type = Real; };
using Lanes = Vector<LANES>::type;

// Through memcpy, since tensors need not be aligned as vectors are.
template <class T> inline T read(const Real* at, T) { T x; std::memcpy(&x, at, sizeof x); return x; }
template <class T> inline void write(Real* at, T x) { std::memcpy(at, &x, sizeof x); }
template <class T> inline T larger(T a, T b) { return a > b ? a : b; }
inline Real square_root(Real x) { return std::sqrt(x); }
inline Lanes square_root(Lanes x) { for (int k = 0; k < LANES; k++) x[k] = std::sqrt(x[k]); return x; }
inline Index whole_lanes(Index n) { return (n + LANES - 1) / LANES * LANES; }

// f(index, zero) on whole vectors, and then on the entries that are left.
template <class F> inline void each(Index n, F f) {
  Index j = 0;
  for (; j + LANES <= n; j += LANES) f(j, Lanes{});
  for (; j < n; j++) f(j, Real{});
}

template <int N> inline Real sum_of_lanes(typename Vector<N>::type x) {
  if constexpr (N == 1) return x;
  else {
    typename Vector<N / 2>::type halves[2];
    std::memcpy(halves, &x, sizeof x);
    return sum_of_lanes<N / 2>(halves[0] + halves[1]);
  }
}

struct Totals {
  Lanes sums{}, peaks{};
  Real sum_of_rest = 0, peak_of_rest = 0;
  void add(Lanes x) { sums += x; peaks = larger(peaks, x); }
  void add(Real x) { sum_of_rest += x; peak_of_rest = larger(peak_of_rest, x); }
  Real sum() const { return sum_of_rest + sum_of_lanes<LANES>(sums); }
  Real peak() const { Real x = peak_of_rest; for (int k = 0; k < LANES; k++) x = larger<Real>(x, peaks[k]); return x; }
};

// Row i starts at data + i * down. Only a product's left factor, and `copy`, take `across` ≠ 1.
struct View {
  Real* data;
  Index down, across = 1;
  Real* operator[](Index i) const { return data + i * down; }
  View T() const { return {data, across, down}; }
  View from(Index i, Index j = 0) const { return {data + i * down + j * across, down, across}; }
};

// Rows that lie a power of two apart would push each other out of the cache.
View scratch(int slot, Index rows, Index cols) {
  thread_local std::vector<Lanes> slots[7];
  const Index down = whole_lanes(cols) + (whole_lanes(cols) % 128 ? 0 : 2 * LANES);
  if (Index(slots[slot].size()) * LANES < rows * down) slots[slot].resize(rows * down / LANES);
  return {(Real*)slots[slot].data(), down};
}

View zeros(int slot, Index rows, Index cols) {
  const View x = scratch(slot, rows, cols);
  std::fill(x[0], x[rows], 0);
  return x;
}

using Eight = Vector<8>::type;
using Integer = std::conditional_t<sizeof(Real) == 8, int64_t, int32_t>;
template <int... Picks> inline Eight picked(Eight a, Eight b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Picks...);
#else
  typedef Integer Mask __attribute__((vector_size(sizeof(Eight))));
  return __builtin_shuffle(a, b, Mask{Picks...});
#endif
}

inline void transpose_eight(View from, View to) {
  Eight x[8], y[8];
  for (int i = 0; i < 8; i++) x[i] = read(from[i], Eight{});
  for (int i = 0; i < 8; i += 2) {
    y[i] = picked<0, 8, 1, 9, 4, 12, 5, 13>(x[i], x[i + 1]);
    y[i + 1] = picked<2, 10, 3, 11, 6, 14, 7, 15>(x[i], x[i + 1]);
  }
  for (int i = 0; i < 4; i++) {
    const int at = i / 2 * 4 + i % 2;
    x[2 * i] = picked<0, 1, 8, 9, 4, 5, 12, 13>(y[at], y[at + 2]);
    x[2 * i + 1] = picked<2, 3, 10, 11, 6, 7, 14, 15>(y[at], y[at + 2]);
  }
  for (int i = 0; i < 4; i++) {
    write(to[i], picked<0, 1, 2, 3, 8, 9, 10, 11>(x[i], x[i + 4]));
    write(to[i + 4], picked<4, 5, 6, 7, 12, 13, 14, 15>(x[i], x[i + 4]));
  }
}

inline void scale(Index cols, const Real* from, Real factor, Real* to) {
  each(cols, [=](Index j, auto t) { write(to + j, factor * read(from + j, t)); });
}

void scale(Index rows, Index cols, const View& from, Real factor, const View& to) {
  for (Index i = 0; i < rows; i++) scale(cols, from[i], factor, to[i]);
}

View copy(Index rows, Index cols, View from, View to) {
  if (from.across == 1 && to.across == 1) return scale(rows, cols, from, 1, to), to;
  if (to.across != 1 && to.down == 1) return copy(cols, rows, from.T(), to.T()), to;
  const bool is_transposed = from.down == 1 && to.across == 1;
  const Index tall = is_transposed ? rows / 8 * 8 : 0, wide = cols / 8 * 8;
  for (Index j = 0; j < wide; j += 8)
    for (Index i = 0; i < tall; i += 8) transpose_eight(from.from(i, j).T(), to.from(i, j));
  for (Index i = 0; i < rows; i++)
    for (Index j = i < tall ? wide : 0; j < cols; j++) *to.from(i, j).data = *from.from(i, j).data;
  return to;
}

struct Product {  // c = alpha a b + beta c
  View a, b, c;
  Index rows, inner, cols;
  Real alpha = 1, beta = 0;
  bool is_symmetric = false;  // then what lies below the diagonal is copied from above it

  template <int Rows, int Wide, int N> void tile(View panel, Index i, Index j) const {
    typename Vector<N>::type sums[Rows][Wide] = {}, row[Wide], t{};
    const Real *left = a[i], *right = panel.data;
    for (Index k = 0; k < inner; k++, left += a.across, right += panel.down) {
      for (int w = 0; w < Wide; w++) row[w] = read(right + w * N, t);
      for (int r = 0; r < Rows; r++)
        for (int w = 0; w < Wide; w++) sums[r][w] += left[r * a.down] * row[w];
    }
    const Product own = *this;  // a write might alias the members
    for (int r = 0; r < Rows; r++)
      for (int w = 0; w < Wide; w++) {
        Real* at = own.c[i + r] + j + w * N;
        write(at, own.beta ? own.alpha * sums[r][w] + own.beta * read(at, t) : own.alpha * sums[r][w]);
      }
  }
  template <int Wide, int N> void columns(Index& j) const {
    for (; j + Wide * N <= cols; j += Wide * N) {
      const Index stop = is_symmetric ? j + Wide * N : rows;
      Index i = 0;
      View panel = b.from(0, j);
      if (stop > 2 * TALL && b.down % 128 == 0) panel = copy(inner, Wide * N, panel, scratch(5, inner, Wide * N));
      for (; i + TALL <= stop && stop - i != TALL + 2; i += TALL) tile<TALL, Wide, N>(panel, i, j);
      for (; i + 4 <= stop; i += 4) tile<4, Wide, N>(panel, i, j);
      for (; i + 2 <= stop; i += 2) tile<2, Wide, N>(panel, i, j);
      for (; i < stop; i++) tile<1, Wide, N>(panel, i, j);
      if (is_symmetric) copy(Wide * N, j, c.from(0, j).T(), c.from(j));
    }
  }
  View operator()() const {
    Index j = 0;
    columns<2, LANES>(j), columns<1, LANES>(j), columns<1, LANES / 2>(j), columns<1, 1>(j);
    return c;
  }
};

// x becomes x^y, for x > 0. The library's has no vector form, so float32 takes series that are good
// to 3e-7. Two short loops keep a core busier than one long one.
void powers(Lanes* first, Lanes* last, Real y) {
  if constexpr (sizeof(Real) == 8) {
    for (Real* x = (Real*)first; x < (Real*)last; x++) *x = std::pow(*x, y);
    return;
  }
  typedef Integer Bits __attribute__((vector_size(BYTES)));
  constexpr int CHUNK = 32;
  for (; first < last; first += CHUNK) {
    const int count = std::min<Index>(CHUNK, last - first);
    Bits twos[CHUNK];
    for (int k = 0; k < count; k++) {
      const Bits exponent = ((Bits)first[k] - 0x3f3504f3) >> 23;  // which leaves a mantissa from 1/√2 to √2
      const Lanes m = (Lanes)((Bits)first[k] - (exponent << 23)), s = (m - 1) / (m + 1), ss = s * s;
      const Lanes atanh = s * (1 + ss * (Real(1. / 3) + ss * (Real(1. / 5) + ss * Real(1. / 7))));
      const Lanes whole = y * __builtin_convertvector(exponent, Lanes), rest = Real(2 / M_LN2) * y * atanh;
      twos[k] = __builtin_convertvector(whole + rest + Real(256.5), Bits) - 256;
      first[k] = (whole - __builtin_convertvector(twos[k], Lanes) + rest) * Real(M_LN2);
    }
    for (int k = 0; k < count; k++) {
      Lanes sum = Lanes{} + Real(1. / 720);
      for (Real term : {1. / 120, 1. / 24, 1. / 6, 1. / 2, 1., 1.}) sum = term + sum * first[k];
      first[k] = (Lanes)((Bits)sum + (twos[k] << 23));
    }
  }
}

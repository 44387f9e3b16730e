// `direction.direction` and `eigenbasis.refreshed` for a CPU, one block at a time, so that a block
// stays in the cache. It passes over padding and absent elements. `kernel.py` defines `Real`.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <numeric>
#include <vector>

#ifdef __AVX512F__
constexpr int BYTES = 64, TALL = 8;  // of a vector; the rows of a product that its registers hold
#else
constexpr int BYTES = 32, TALL = 4;
#endif
constexpr int LANES = BYTES / sizeof(Real);
constexpr Real TINY = 1e-30, SHIFT = 1e-5;
using Index = int64_t;
template <int N> struct Vector { typedef Real type __attribute__((vector_size(N * sizeof(Real)))); };
template <> struct Vector<1> { using type = Real; };
using Lanes = Vector<LANES>::type;

// Through memcpy, since tensors need not be aligned as vectors are.
template <class T> inline T read(const Real* at, T) { T x; std::memcpy(&x, at, sizeof x); return x; }
template <class T> inline void write(Real* at, T x) { std::memcpy(at, &x, sizeof x); }
template <class T> inline T larger(T a, T b) { return a > b ? a : b; }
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

// Row i starts at data + i * down. Only the left factor of a product may have `across` ≠ 1.
struct View {
  Real* data;
  Index down, across = 1;
  Real* operator[](Index i) const { return data + i * down; }
  View T() const { return {data, across, down}; }
  View from(Index i, Index j = 0) const { return {data + i * down + j * across, down, across}; }
};

View scratch(int slot, Index rows, Index cols) {
  thread_local std::vector<Lanes> slots[6];
  const size_t size = rows * whole_lanes(cols) / LANES;
  if (slots[slot].size() < size) slots[slot].resize(size);
  return {(Real*)slots[slot].data(), whole_lanes(cols)};
}

void copy(Index rows, Index cols, View from, View to, Real factor = 1) {
  for (Index i = 0; i < rows; i++) each(cols, [&](Index j, auto t) { write(to[i] + j, factor * read(from[i] + j, t)); });
}

View transposed(Index rows, Index cols, View from, View to) {
  Index first = 0;
  for (; first + 8 <= rows; first += 8)
    for (Index j = 0; j < cols; j++) {
      Vector<8>::type column;
      for (int i = 0; i < 8; i++) column[i] = from[first + i][j];
      write(to[j] + first, column);
    }
  for (; first < rows; first++) for (Index j = 0; j < cols; j++) to[j][first] = from[first][j];
  return to;
}

struct Product {  // c = alpha a b + beta c
  View a, b, c;
  Index rows, inner, cols;
  Real alpha = 1, beta = 0;

  template <int Rows, int Wide, int N> void tile(View panel, Index i, Index j) const {
    typename Vector<N>::type sums[Rows][Wide] = {}, row[Wide], t{};
    for (Index k = 0; k < inner; k++) {
      for (int w = 0; w < Wide; w++) row[w] = read(panel[k] + w * N, t);
      for (int r = 0; r < Rows; r++)
        for (int w = 0; w < Wide; w++) sums[r][w] += a[i + r][k * a.across] * row[w];
    }
    for (int r = 0; r < Rows; r++)
      for (int w = 0; w < Wide; w++) {
        Real* at = c[i + r] + j + w * N;
        write(at, beta ? alpha * sums[r][w] + beta * read(at, t) : alpha * sums[r][w]);
      }
  }
  template <int Wide, int N> void columns(Index& j) const {
    for (; j + Wide * N <= cols; j += Wide * N) {
      Index i = 0;
      View panel = b.from(0, j);
      // Rows that lie a power of two apart would push each other out of the cache.
      if (rows > 2 * TALL && b.down >= 128) copy(inner, Wide * N, b.from(0, j), panel = scratch(5, inner, Wide * N));
      for (; i + TALL <= rows; i += TALL) tile<TALL, Wide, N>(panel, i, j);
      for (; i < rows; i++) tile<1, Wide, N>(panel, i, j);
    }
  }
  View operator()() const {
    Index j = 0;
    columns<2, LANES>(j), columns<1, LANES>(j), columns<1, LANES / 2>(j), columns<1, 1>(j);
    return c;
  }
};

// x^y for x > 0. The library's has no vector form, so float32 takes series that are good to 1e-7.
inline Lanes power(Lanes x, Real y) {
  if constexpr (sizeof(Real) == 8) {
    for (int k = 0; k < LANES; k++) x[k] = std::pow(x[k], y);
    return x;
  }
  typedef std::conditional_t<sizeof(Real) == 8, int64_t, int32_t> Bits __attribute__((vector_size(BYTES)));
  const Bits exponent = ((Bits)x - 0x3f3504f3) >> 23;  // which leaves a mantissa from 1/√2 to √2
  const Lanes m = (Lanes)((Bits)x - (exponent << 23)), s = (m - 1) / (m + 1), ss = s * s;
  const Lanes atanh = s * (1 + ss * (Real(1. / 3) + ss * (Real(1. / 5) + ss * Real(1. / 7))));
  const Lanes whole = y * __builtin_convertvector(exponent, Lanes), rest = Real(2 / M_LN2) * y * atanh;
  const Bits n = __builtin_convertvector(whole + rest + Real(256.5), Bits) - 256;
  const Lanes f = (whole - __builtin_convertvector(n, Lanes) + rest) * Real(M_LN2);
  Lanes sum = Lanes{} + 1;
  for (int k = 7; k > 0; k--) sum = 1 + sum * f * Real(1. / k);
  return (Lanes)((Bits)sum + (n << 23));
}

struct Batch {  // as `kernel.py` fills it; a side that is not rotated has null pointers
  Index count, elements, rows, cols, threads;
  Real *exp_avg_sq, *left_covariance, *left_basis, *right_covariance, *right_basis, *momentum;
};

struct Block {
  View exp_avg_sq, left_covariance, left_basis, right_covariance, right_basis, momentum;
  Block(const Batch& x, Index k) {
    auto square = [&](Real* all, Index n) { return View{all ? all + k * n * n : nullptr, n}; };
    exp_avg_sq = {x.exp_avg_sq + k * x.rows * x.cols, x.cols};
    left_covariance = square(x.left_covariance, x.rows), left_basis = square(x.left_basis, x.rows);
    right_covariance = square(x.right_covariance, x.cols), right_basis = square(x.right_basis, x.cols);
    momentum = {x.momentum + k * x.rows * x.elements * x.cols, x.elements * x.cols};
  }
};

// From the sums of V along the other axis to the weights that whiten this one.
void whitening_weights(Real* sums, Index n) {
  const Real peak = *std::max_element(sums, sums + n) + TINY;
  for (Index j = 0; j < n; j++) sums[j] = 1 / std::sqrt(sums[j] / peak + Real(1e-6));
}

// `grads` has the rotated gradients of the elements that are present, one under the other.
void observe(const Block& x, View grads, Index present, Index rows, Index cols, Real share) {
  std::vector<Real> by_row(rows), by_col(cols);
  for (Index i = 0; i < rows; i++) {
    Totals totals;
    each(cols, [&](Index j, auto squares) {
      for (Index e = 0; e < present; e++) { auto g = read(grads[e * rows + i] + j, squares); squares += g * g; }
      auto v = read(x.exp_avg_sq[i] + j, squares);
      write(x.exp_avg_sq[i] + j, v += share * (squares / Real(present) - v));
      write(&by_col[j], read(&by_col[j], v) + v);
      totals.add(v);
    });
    by_row[i] = totals.sum();
  }
  whitening_weights(by_row.data(), rows), whitening_weights(by_col.data(), cols);
  const View y = scratch(1, rows, cols), yt = scratch(2, cols, rows);
  for (Index e = 0; x.left_basis.data && e < present; e++) {
    const View g = grads.from(e * rows);
    for (Index i = 0; i < rows; i++) each(cols, [&](Index j, auto t) { write(y[i] + j, read(g[i] + j, t) * read(&by_col[j], t)); });
    Product{y, transposed(rows, cols, y, yt), x.left_covariance, rows, cols, rows, share / present, e ? 1 : 1 - share}();
  }
  if (!x.right_basis.data) return;
  const View z = scratch(1, present * rows, cols);
  for (Index i = 0; i < present * rows; i++) copy(1, cols, grads.from(i), z.from(i), by_row[i % rows]);
  Product{z.T(), z, x.right_covariance, cols, present * rows, cols, share / present, 1 - share}();
}

View whitening(const Block& x, Index rows, Index cols, Real damping, Real exponent) {
  const View factors = scratch(2, rows, cols);
  std::fill(factors[0], factors[rows], 0);
  copy(rows, cols, x.exp_avg_sq, factors);
  Totals totals;
  each(rows * factors.down, [&](Index j, auto t) { totals.add(read(factors.data + j, t)); });
  const Real floor = damping * std::max(std::sqrt(totals.peak()), Real(1e-12));
  for (Lanes* at = (Lanes*)factors[0]; at < (Lanes*)factors[rows]; at++) {
    Lanes root = *at;
    for (int k = 0; k < LANES; k++) root[k] = std::sqrt(root[k]);
    *at = power(root + floor, -2 * exponent);
  }
  return factors;
}

enum { ACTIVE, GAIN, MOMENTUM_SHARE, STATISTICS_SHARE, DAMPING, ROWS, COLS, NORM, PEAK, MOMENTUM_NORM };

void direction_of(const Batch& batch, Index k, Real* all, Real* const* numbers, Real exponent) {
  const Block x(batch, k);
  auto own = [&](int which) { return numbers[which] + k * batch.elements; };
  auto matrix = [&](Index e) { return View{all + (k * batch.elements + e) * batch.rows * batch.cols, batch.cols}; };
  const Index rows = *own(ROWS), cols = *own(COLS);
  std::vector<Index> present;
  for (Index e = 0; e < batch.elements; e++) if (own(ACTIVE)[e]) present.push_back(e);
  if (present.empty()) return;
  const Index count = present.size(), tall = count * rows;

  View grads = scratch(0, tall, cols), spare = scratch(3, tall, cols);
  for (Index n = 0; n < count; n++) {
    const Index e = present[n];
    if (x.left_basis.data) Product{x.left_basis.T(), matrix(e), grads.from(n * rows), rows, rows, cols, own(GAIN)[e]}();
    else copy(rows, cols, matrix(e), grads.from(n * rows), own(GAIN)[e]);
  }
  if (x.right_basis.data) Product{grads, x.right_basis, spare, tall, cols, cols}(), std::swap(grads, spare);
  observe(x, grads, count, rows, cols, *std::min_element(own(STATISTICS_SHARE), own(STATISTICS_SHARE) + batch.elements));

  const Real damping = std::accumulate(own(DAMPING), own(DAMPING) + batch.elements, 0.0) / batch.elements;
  const View factors = whitening(x, rows, cols, damping, exponent);
  for (Index n = 0; n < count; n++) {
    const Index e = present[n];
    const View momentum = x.momentum.from(0, e * batch.cols), update = grads.from(n * rows);
    const Real share = own(MOMENTUM_SHARE)[e];
    Totals of_update, of_momentum;
    for (Index i = 0; i < rows; i++)
      each(cols, [&](Index j, auto t) {
        auto g = read(update[i] + j, t), m = read(momentum[i] + j, t);
        write(momentum[i] + j, m += share * (g - m));
        write(update[i] + j, g = (m + share * (g - m)) * read(factors[i] + j, t));
        of_update.add(g * g), of_momentum.add(m * m);
      });
    own(NORM)[e] = std::sqrt(of_update.sum()), own(PEAK)[e] = std::sqrt(of_update.peak());
    own(MOMENTUM_NORM)[e] = std::sqrt(of_momentum.sum());
  }

  if (x.right_basis.data) {
    const View back = transposed(cols, cols, x.right_basis, scratch(1, cols, cols));
    Product{grads, back, spare, tall, cols, cols}(), std::swap(grads, spare);
  }
  for (Index n = 0; n < count; n++)
    if (x.left_basis.data) Product{x.left_basis, grads.from(n * rows), matrix(present[n]), rows, rows, cols}();
    else copy(rows, cols, grads.from(n * rows), matrix(present[n]));
}

// The rows of `a` are reflected in v, whose norm is √2 and which is zero before `start`. Several
// go together, since each waits for the sum of its lanes.
template <int Rows> inline void reflect(View a, const Real* v, Index start) {
  const Index from = start / LANES * LANES;
  Lanes dots[Rows] = {}, t{};
  for (Index j = from; j < a.down; j += LANES)
    for (int r = 0; r < Rows; r++) dots[r] += read(a[r] + j, t) * read(v + j, t);
  Real sums[Rows];
  for (int r = 0; r < Rows; r++) sums[r] = sum_of_lanes<LANES>(dots[r]);
  for (Index j = from; j < a.down; j += LANES)
    for (int r = 0; r < Rows; r++) write(a[r] + j, read(a[r] + j, t) - sums[r] * read(v + j, t));
}

void reflect(View a, Index first, Index n, const Real* v, Index start) {
  for (; first + 4 <= n; first += 4) reflect<4>(a.from(first), v, start);
  for (; first < n; first++) reflect<1>(a.from(first), v, start);
}

// Householder's QR of aᵀ. The rows of `q`, which is zero, become the columns of Q.
void orthonormalize(View a, View q, Index n) {
  for (Index k = 0; k < n; k++) {
    Real* v = a[k];
    std::fill(v, v + k, 0);
    Totals squares;
    each(a.down, [&](Index j, auto t) { t = read(v + j, t); squares.add(t * t); });
    const Real norm = std::sqrt(squares.sum()), first = std::abs(v[k]);
    v[k] += std::copysign(norm, v[k]);
    copy(1, n, a.from(k), a.from(k), norm > 0 ? 1 / std::sqrt(norm * (norm + first)) : 0);
    reflect(a, k + 1, n, v, k);
    q[k][k] = 1;
  }
  for (Index k = n - 1; k >= 0; k--) reflect(q, k, n, a[k], k);
}

// The next basis of one side. The other side's axes, of V and of the momentum, are `other` long.
void refresh_side(View covariance, View basis, View exp_avg_sq, View momentum, Index other, Index elements, bool is_left) {
  const Index size = basis.down;
  Index n = size;  // padding, and directions that no gradient has reached, come last and stay
  while (n && !covariance[n - 1][n - 1]) n--;
  if (!n) return;
  auto value = [&](Index i) { return std::max(covariance[i][i], Real(0)); };
  std::vector<Index> order(n);
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](Index i, Index j) { return value(i) > value(j); });
  std::vector<Real> line(n);
  for (Index j = 0; j < other; j++) {
    for (Index i = 0; i < n; i++) line[i] = *exp_avg_sq.from(order[i], j).data;
    for (Index i = 0; i < n; i++) *exp_avg_sq.from(i, j).data = line[i];
  }

  const View a = scratch(0, n, n), qt = scratch(1, n, n), x = scratch(2, size, n), gram = scratch(3, n, n);
  std::fill(a[0], a[n], 0), std::fill(qt[0], qt[n], 0);
  for (Index i = 0; i < n; i++) {
    copy(1, n, covariance.from(order[i]), a.from(i), 1 / (value(order[0]) + TINY));
    a[i][order[i]] += SHIFT;
  }
  orthonormalize(a, qt, n);
  const View q = transposed(n, n, qt, a);
  Product{qt, Product{covariance, q, x, n, n, n}(), covariance, n, n, n}();
  copy(size, n, Product{basis, q, x, size, n, n}(), basis);
  Product{x, Product{x.T(), x, gram, n, size, n}(), basis, size, n, n, -0.5, 1.5}();
  const Index many = other * elements;
  if (is_left) copy(n, many, Product{qt, momentum, scratch(4, n, many), n, n, many}(), momentum);
  else copy(many, n, Product{momentum, q, scratch(4, many, n), many, n, n}(), momentum);
}

// `numbers` has [count, elements] of each, and `grads`, [count, elements, rows, cols], is overwritten.
extern "C" void direction(const Batch* x, Real* grads, Real* const* numbers, double exponent) {
#pragma omp parallel for num_threads(x->threads) schedule(dynamic)
  for (Index k = 0; k < x->count; k++) direction_of(*x, k, grads, numbers, exponent);
}

extern "C" void refresh(const Batch* batch) {
#pragma omp parallel for num_threads(batch->threads) schedule(dynamic)
  for (Index k = 0; k < batch->count; k++) {
    const Block x(*batch, k);
    if (x.left_basis.data) refresh_side(x.left_covariance, x.left_basis, x.exp_avg_sq, x.momentum, batch->cols, batch->elements, true);
    if (x.right_basis.data) refresh_side(x.right_covariance, x.right_basis, x.exp_avg_sq.T(), {x.momentum.data, batch->cols}, batch->rows, batch->elements, false);
  }
}

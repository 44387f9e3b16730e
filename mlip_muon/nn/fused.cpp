// The convolution on the CPU, with its first and second derivatives. `fused.py` puts the sizes
// before this text, and the paths in place of the mark below. No message is ever written to memory.
#include <cstdint>
#include <cstring>
#ifdef _OPENMP
#include <omp.h>
#else
inline int omp_get_thread_num() { return 0; }
#endif

typedef Real Lanes __attribute__((vector_size(LANES * sizeof(Real))));

// A value and its derivative along one direction: running the first derivative on these gives
// the second.
template <class T> struct Dual { T value, slope; };
template <class T> inline Dual<T> operator*(Real a, Dual<T> b) { return {a * b.value, a * b.slope}; }
template <class A, class B> inline auto operator*(Dual<A> a, Dual<B> b) {
  return Dual<decltype(a.value * b.value)>{a.value * b.value, a.value * b.slope + a.slope * b.value};
}
template <class T> inline void operator+=(Dual<T>& a, Dual<T> b) { a.value += b.value; a.slope += b.slope; }

// Through memcpy, since tensors need not be aligned as vectors are.
template <class T> inline T read(const Real* at) { T x; std::memcpy(&x, at, sizeof x); return x; }
inline void write(Real* at, Lanes x) { std::memcpy(at, &x, sizeof x); }
inline void add(Real* at, Lanes x) { write(at, read<Lanes>(at) + x); }
template <int Order, class T> inline auto load(const Real* values, const Real* slopes, int64_t at) {
  if constexpr (Order == 2) return Dual<T>{read<T>(values + at), read<T>(slopes + at)};
  else return read<T>(values + at);
}
inline Lanes result(Lanes x) { return x; }
inline Lanes result(Dual<Lanes> x) { return x.slope; }
inline Dual<Lanes> operator*(Lanes a, Dual<Lanes> b) { return {a * b.value, a * b.slope}; }

// Order 0 writes `out`. Order 1 writes the gradients of Σ g·out. Order 2 writes the derivatives
// of all four along (tx, ty, tw). `out` and `dx` have a zeroed slice for each thread.
template <int Order>
__attribute__((flatten)) void run(int64_t threads, int64_t atoms, int64_t count, void** p) {
  const int64_t* pairs = (const int64_t*)p[0];
  const Real *xs = (Real*)p[1], *ys = (Real*)p[2], *ws = (Real*)p[3], *gs = (Real*)p[4];
  const Real *tx = (Real*)p[5], *ty = (Real*)p[6], *tw = (Real*)p[7];
  Real *dys = (Real*)p[10], *dws = (Real*)p[11];
  using Vector = decltype(load<Order, Lanes>(xs, tx, 0));
  using Scalar = decltype(load<Order, Real>(ys, ty, 0));

#pragma omp parallel for num_threads(threads) schedule(static)
  for (int64_t pair = 0; pair < count; pair++) {
    Real* outs = (Real*)p[8] + (Order != 1) * omp_get_thread_num() * atoms * OUT;
    Real* dxs = (Real*)p[9] + (Order != 0) * omp_get_thread_num() * atoms * IN * WIDTH;
    for (int way = 0; way < 2; way++) {
      const int64_t to = pairs[2 * pair + way] * OUT, from = pairs[2 * pair + 1 - way] * IN * WIDTH;
      Scalar y[HARMONICS];
      Real sign[HARMONICS];
      for (int l = 0, m = 0; m < HARMONICS; m++) {
        l += m == (l + 1) * (l + 1);
        sign[m] = way && l % 2 ? -1 : 1;
        y[m] = sign[m] * load<Order, Real>(ys, ty, pair * HARMONICS + m);
      }
      Vector dy[HARMONICS] = {};
      for (int c = 0; c < WIDTH; c += LANES) {
        Vector x[IN], dx[IN] = {}, w, dw, t, gw;
        Lanes g;
        int64_t w_at;
        for (int m = 0; m < IN; m++) x[m] = load<Order, Lanes>(xs, tx, from + m * WIDTH + c);
#define PATH(k) w_at = (pair * COUNT + k) * WIDTH + c; w = load<Order, Lanes>(ws, tw, w_at); dw = Vector{};
#define ROW(at) t = Vector{}; if constexpr (Order > 0) { g = read<Lanes>(gs + to + at + c); gw = g * w; }
#define TERM(i, j, cg) t += (Real(cg) * y[j]) * x[i]; \
  if constexpr (Order > 0) { dx[i] += (Real(cg) * y[j]) * gw; dy[j] += Real(cg) * (gw * x[i]); }
#define END_ROW(at) if constexpr (Order != 1) add(outs + to + at + c, result(w * t)); \
  if constexpr (Order > 0) dw += g * t;
#define END_PATH if constexpr (Order > 0) { if (way) add(dws + w_at, result(dw)); else write(dws + w_at, result(dw)); }
        /* PATHS */
        if constexpr (Order > 0)
          for (int m = 0; m < IN; m++) add(dxs + from + m * WIDTH + c, result(dx[m]));
      }
      if constexpr (Order > 0)
        for (int m = 0; m < HARMONICS; m++) {
          Real sum = 0;
          for (int lane = 0; lane < LANES; lane++) sum += result(dy[m])[lane];
          dys[pair * HARMONICS + m] = (way ? dys[pair * HARMONICS + m] : 0) + sign[m] * sum;
        }
    }
  }
}

extern "C" void convolve(int64_t order, int64_t threads, int64_t atoms, int64_t count, void** p) {
  (order == 0 ? run<0> : order == 1 ? run<1> : run<2>)(threads, atoms, count, p);
}

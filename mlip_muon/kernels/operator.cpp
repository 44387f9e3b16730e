// What all kernels share. `operator.py` puts Real, LANES, INPUTS and OUTPUTS before this text.
// Order 0 adds to the outputs. Order 1 adds to the inputs' gradients, given the outputs'. Order 2
// adds the derivatives of both along the inputs' slopes.
#include <cstdint>
#include <vector>

#define UNROLL _Pragma("GCC unroll 1024")
#define INLINE inline __attribute__((always_inline))
typedef Real Lanes __attribute__((vector_size(LANES * sizeof(Real))));

// A value and its derivative along one direction: the first derivative of these is the second.
// GCC's own copy would move half a vector at a time, and the next read would wait for both.
template <class T> struct Dual {
  T value, slope;
  INLINE Dual(T value = T{}, T slope = T{}) : value(value), slope(slope) {}
  INLINE Dual(const Dual& x) : value(x.value), slope(x.slope) {}
  INLINE void operator=(const Dual& x) { value = x.value; slope = x.slope; }
};
template <class A, class B> INLINE auto operator*(Dual<A> a, Dual<B> b) {
  return Dual{a.value * b.value, a.value * b.slope + a.slope * b.value};
}
template <class T> INLINE auto operator*(Real a, Dual<T> b) { return Dual{a * b.value, a * b.slope}; }
template <class T> INLINE auto operator*(Lanes a, Dual<T> b) { return Dual{a * b.value, a * b.slope}; }
template <class T> INLINE void operator+=(Dual<T>& a, Dual<T> b) { a.value += b.value; a.slope += b.slope; }
INLINE Lanes result(Lanes x) { return x; }
INLINE Lanes result(Dual<Lanes> x) { return x.slope; }

// N channels, which may be fewer than the lanes. Tensors need not be aligned as vectors are.
// Not by memcpy, which may move half a vector at a time.
typedef Lanes Unaligned __attribute__((aligned(sizeof(Real))));
template <int N, class T = Lanes> INLINE T read(const Real* at) {
  if constexpr (sizeof(T) == sizeof(Real)) return *at;
  else if constexpr (N == LANES) return *(const Unaligned*)at;
  else {
    Lanes x{};
    for (int lane = 0; lane < N; lane++) x[lane] = at[lane];
    return x;
  }
}
template <int N> INLINE void write(Real* at, Lanes x) {
  if constexpr (N == LANES) *(Unaligned*)at = x;
  else for (int lane = 0; lane < N; lane++) at[lane] = x[lane];
}
template <int N> INLINE void add(Real* at, Lanes x) { write<N>(at, read<N>(at) + x); }

template <int Order> struct Input {
  const Real *value, *slope;
  Real* grad;
  static Input of(Real** p, int k) {
    return {p[k], p[INPUTS + OUTPUTS + k], p[2 * INPUTS + OUTPUTS + k]};
  }
  INLINE Input operator+(int64_t n) const { return {value + n, slope + n, grad + n}; }
  template <int N, class T = Lanes> INLINE auto load(int64_t at) const {
    if constexpr (Order == 2) return Dual{read<N, T>(value + at), read<N, T>(slope + at)};
    else return read<N, T>(value + at);
  }
};

struct Output {
  const Real* grad;
  Real* value;
  static Output of(Real** p, int k) { return {p[INPUTS + k], p[3 * INPUTS + OUTPUTS + k]}; }
  INLINE Output operator+(int64_t n) const { return {grad + n, value + n}; }
};

template <int N> struct Count { static constexpr int value = N; };

// `work(first channel, Count<channels>)`, in pieces of `Step` and one of the rest.
template <int Width, int Step, class Work> INLINE void over_channels(Work work) {
  _Pragma("GCC unroll 1") for (int c = 0; c + Step <= Width; c += Step) work(c, Count<Step>{});
  if constexpr (Width % Step > 0) work(Width - Width % Step, Count<Width % Step>{});
}

// `index` is [rows, columns], and names atoms.
struct Job { int64_t threads, atoms, rows, columns, flag; const int64_t* index; Real** p; };
template <int Order> void run(Job job);

extern "C" void kernel(int64_t order, const int64_t* sizes, const int64_t* index, Real** p) {
  Job job{sizes[0], sizes[1], sizes[2], sizes[3], sizes[4], index, p};
  (order == 0 ? run<0> : order == 1 ? run<1> : run<2>)(job);
}

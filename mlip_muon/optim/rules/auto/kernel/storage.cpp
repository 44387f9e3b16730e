// `storage.py`. A library stores its state as `Statistic` and `Basis`: these two types, or `Real`.
// The conversions work on bits, since few compilers have vectors of 16-bit floats.
template <class T, int N> struct Many { typedef T type __attribute__((vector_size(N * sizeof(T)))); };

struct BFloat16 {
  uint16_t bits;
  template <class Floats, class Bits> static Bits widened(Bits x) { return x << 16; }
  template <class Floats, class Bits> static Bits narrowed(Bits x) { return (x + 0x7fff + (x >> 16 & 1)) >> 16; }
};

struct Float16 {  // finite
  uint16_t bits;
  static constexpr int32_t REBIAS = 112 << 23, LEAST_NORMAL = 113 << 23, HALF = 126 << 23;
  template <class Floats, class Bits> static Bits widened(Bits x) {
    const Bits size = ((x & 0x7fff) << 13) + REBIAS, subnormal = (Bits)((Floats)(size + (1 << 23)) - 0x1p-14f);
    const Bits is_subnormal = size < LEAST_NORMAL;
    return (is_subnormal & subnormal) | (~is_subnormal & size) | (x & 0x8000) << 16;
  }
  template <class Floats, class Bits> static Bits narrowed(Bits x) {
    const Bits size = x & 0x7fffffff, normal = (size - REBIAS + 0xfff + (size >> 13 & 1)) >> 13;
    const Bits is_subnormal = size < LEAST_NORMAL, subnormal = (Bits)((Floats)size + 0.5f) - HALF;
    return (is_subnormal & subnormal) | (~is_subnormal & normal) | (x >> 16 & 0x8000);
  }
};

template <int N, class From, class To> inline void convert(const From* from, To* to) {
  using Floats = typename Many<float, N>::type;
  using Bits = typename Many<int32_t, N>::type;
  using Halves = typename Many<uint16_t, N>::type;
  Bits wide;
  Halves narrow;
  if constexpr (std::is_same_v<From, To>) std::memcpy(to, from, N * sizeof(To));
  else if constexpr (sizeof(From) == 2) {
    std::memcpy(&narrow, from, sizeof narrow);
    wide = From::template widened<Floats>(__builtin_convertvector(narrow, Bits));
    std::memcpy(to, &wide, sizeof wide);
  } else {
    std::memcpy(&wide, from, sizeof wide);
    narrow = __builtin_convertvector(To::template narrowed<Floats>(wide), Halves);
    std::memcpy(to, &narrow, sizeof narrow);
  }
}

// A matrix of the state, without its padding. One that is absent has no data.
template <class T> struct Stored {
  T* data;
  Index rows, cols, down;

  View widened(View to) const {
    for (Index i = 0; data && i < rows; i++)
      each(cols, [from = data + i * down, at = to[i]](Index j, auto t) { convert<sizeof t / sizeof(Real)>(from + j, at + j); });
    return to;
  }
  View widened(int slot) const {
    if constexpr (std::is_same_v<T, Real>) return {data, down};  // to be worked on in place
    else return data ? widened(scratch(slot, rows, cols)) : View{};
  }
  void store(View from) const {
    if ((void*)from.data == data) return;
    for (Index i = 0; data && i < rows; i++)
      each(cols, [at = from[i], to = data + i * down](Index j, auto t) { convert<sizeof t / sizeof(Real)>(at + j, to + j); });
  }
};

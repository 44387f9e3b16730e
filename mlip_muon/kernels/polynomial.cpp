// Sparse polynomials of an atom's components, for each channel. A row of the job lists atoms that
// share their coefficients; an atom that repeats the one before it only fills the row.
#include <numeric>

// The terms of one output that differ in their last factor alone. Component COMPONENTS is one.
template <int Factors> struct Group { int output, component, end, factors[Factors]; };
struct Term { int factor; };
struct Size { int components; };

/* TABLES */

// N channels from c on, for the atoms of one row.
template <int Order, int N> void evaluate(const Job& job, int64_t row, int64_t c) {
  using Vector = decltype(Input<Order>{}.template load<1>(0));
  constexpr int VECTORS = (N + LANES - 1) / LANES, EACH = N < LANES ? N : LANES;
  const Input<Order> coefficients = Input<Order>::of(job.p, 1) + (row * TERMS * WIDTH + c);
  // Side by side, since lines that lie a power of two apart would push each other out of the cache.
  struct Packed { Vector value[VECTORS]; Lanes grad[VECTORS]; };
  std::vector<Packed> packed(TERMS);
  for (int k = 0; k < TERMS; k++)
    for (int v = 0; v < VECTORS; v++)
      packed[k].value[v] = coefficients.template load<EACH>(k * WIDTH + v * LANES);
  const int64_t* atoms = job.index + row * job.columns;
  for (int64_t a = 0; a < job.columns && !(a && atoms[a] == atoms[a - 1]); a++) {
    const Input<Order> input = Input<Order>::of(job.p, 0) + (atoms[a] * COMPONENTS * WIDTH + c);
    Vector x[COMPONENTS + 1][VECTORS], one{};
    Lanes x_grad[COMPONENTS + 1][VECTORS] = {};
    if constexpr (Order == 2) one.value += 1; else one += 1;
    UNROLL for (int v = 0; v < VECTORS; v++) {
      for (int i = 0; i < COMPONENTS; i++) x[i][v] = input.template load<EACH>(i * WIDTH + v * LANES);
      x[COMPONENTS][v] = one;
    }
    int begin = 0;
    for (const auto& group : groups) {
      const Output output = Output::of(job.p, group.output) +
          ((atoms[a] * outputs[group.output].components + group.component) * WIDTH + c);
      Vector product[VECTORS], pulled[VECTORS], sum[VECTORS] = {};
      UNROLL for (int v = 0; v < VECTORS; v++) {
        product[v] = x[group.factors[0]][v];
        UNROLL for (int f = 1; f < FACTORS; f++) product[v] = product[v] * x[group.factors[f]][v];
        if constexpr (Order > 0) pulled[v] = read<EACH>(output.grad + v * LANES) * product[v];
      }
      for (int k = begin; k < group.end; k++) {
        const int last = terms[k].factor;
        UNROLL for (int v = 0; v < VECTORS; v++) {
          const Vector coefficient = packed[k].value[v];
          sum[v] += coefficient * x[last][v];
          if constexpr (Order > 0) {
            packed[k].grad[v] += result(pulled[v] * x[last][v]);
            x_grad[last][v] += result(pulled[v] * coefficient);
          }
        }
      }
      begin = group.end;
      UNROLL for (int v = 0; v < VECTORS; v++) {
        if constexpr (Order != 1) add<EACH>(output.value + v * LANES, result(product[v] * sum[v]));
        if constexpr (Order > 0) {
          const Vector rest = read<EACH>(output.grad + v * LANES) * sum[v];
          UNROLL for (int f = 0; f < FACTORS; f++) {
            Vector others = rest;
            UNROLL for (int h = 0; h < FACTORS; h++)
              if (h != f) others = others * x[group.factors[h]][v];
            x_grad[group.factors[f]][v] += result(others);
          }
        }
      }
    }
    if constexpr (Order > 0)
      for (int i = 0; i < COMPONENTS; i++)
        for (int v = 0; v < VECTORS; v++) write<EACH>(input.grad + i * WIDTH + v * LANES, x_grad[i][v]);
  }
  if constexpr (Order > 0)
    for (int k = 0; k < TERMS; k++)
      for (int v = 0; v < VECTORS; v++)
        write<EACH>(coefficients.grad + k * WIDTH + v * LANES, packed[k].grad[v]);
}

template <int Order> void run(Job job) {
  constexpr int STEP = std::gcd(WIDTH % LANES ? 1 : WIDTH / LANES, 4) * LANES;
  constexpr int PIECES = (WIDTH + STEP - 1) / STEP;
  // In runs, since neighbouring channels of two threads would share lines of the cache.
#pragma omp parallel for num_threads(job.threads) schedule(guided)
  for (int64_t k = 0; k < job.rows * PIECES; k++) {
    const int64_t row = k / PIECES, c = k % PIECES * STEP;
    if (c + STEP <= WIDTH) evaluate<Order, STEP>(job, row, c);
    else if constexpr (WIDTH % STEP > 0) evaluate<Order, WIDTH % STEP>(job, row, c);
  }
}

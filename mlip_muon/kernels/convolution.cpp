// The convolution. No message is ever written to memory. The job's rows are (receiver, sender),
// and its flag says that each stands for the reverse edge too.

// For one edge, a path is a small matrix from the input's components to the output's. An entry is
// one that can be non-zero, and its terms are the harmonics that it sums.
struct Entry { int out, in; };
struct Term { int entry, harmonic; double coefficient; };

template <int Order> struct Edge {
  Real** p;
  int64_t atoms[2], ways;
  Input<Order> harmonics, weights;
  Lanes* harmonics_grad;  // still to be summed over the lanes
};

// Where a path's channels lie in one of the tensors [atoms, components, channels].
struct Place { int tensor, channel; };

template <class Table, int Width, int InWidth, int OutWidth, int Order>
__attribute__((noinline)) void path(const Edge<Order>& edge, Place from, Place to, int harmonic, int weight) {
  using Scalar = decltype(edge.harmonics.template load<1, Real>(0));
  using Vector = decltype(edge.weights.template load<1>(0));
  const Input<Order> weights = edge.weights + weight;
  Scalar matrix[Table::ENTRIES] = {};
  Lanes matrix_grad[Table::ENTRIES] = {};
  UNROLL for (int k = 0; k < Table::TERMS; k++)
    matrix[Table::terms[k].entry] += Real(Table::terms[k].coefficient) *
        edge.harmonics.template load<1, Real>(harmonic + Table::terms[k].harmonic);

  for (int way = 0; way < edge.ways; way++) {
    const Real sign = way && Table::ODD ? -1 : 1;  // of the reverse edge's harmonics
    const Input<Order> input = Input<Order>::of(edge.p, from.tensor) +
        (edge.atoms[1 - way] * Table::IN * InWidth + from.channel);
    const Output output = Output::of(edge.p, to.tensor) +
        (edge.atoms[way] * Table::OUT * OutWidth + to.channel);
    over_channels<Width, LANES>([&](int c, auto count) __attribute__((always_inline)) {
      constexpr int N = decltype(count)::value;
      const Vector w = sign * weights.template load<N>(c);
      Vector sent[Table::IN];
      UNROLL for (int i = 0; i < Table::IN; i++) sent[i] = w * input.template load<N>(i * InWidth + c);
      if constexpr (Order != 1) {
        Vector received[Table::OUT] = {};
        UNROLL for (int k = 0; k < Table::ENTRIES; k++)
          received[Table::entries[k].out] += matrix[k] * sent[Table::entries[k].in];
        UNROLL for (int m = 0; m < Table::OUT; m++)
          add<N>(output.value + m * OutWidth + c, result(received[m]));
      }
      if constexpr (Order > 0) {
        Vector sent_grad[Table::IN] = {}, w_grad{};
        UNROLL for (int k = 0; k < Table::ENTRIES; k++) {
          const Lanes g = read<N>(output.grad + Table::entries[k].out * OutWidth + c);
          sent_grad[Table::entries[k].in] += g * matrix[k];
          matrix_grad[k] += g * result(sent[Table::entries[k].in]);
        }
        UNROLL for (int i = 0; i < Table::IN; i++)
          w_grad += sent_grad[i] * input.template load<N>(i * InWidth + c);
        UNROLL for (int i = 0; i < Table::IN; i++)
          add<N>(input.grad + i * InWidth + c, result(w * sent_grad[i]));
        if (way) add<N>(weights.grad + c, sign * result(w_grad));
        else write<N>(weights.grad + c, result(w_grad));
      }
    });
  }
  if constexpr (Order > 0) {
    UNROLL for (int k = 0; k < Table::TERMS; k++)
      edge.harmonics_grad[harmonic + Table::terms[k].harmonic] +=
          Real(Table::terms[k].coefficient) * matrix_grad[Table::terms[k].entry];
  }
}

/* TABLES */

template <int Order> void convolve(const Job& job, int64_t row) {
  Lanes harmonics_grad[HARMONICS] = {};
  const Edge<Order> edge{
      job.p, {job.index[2 * row], job.index[2 * row + 1]}, 1 + job.flag,
      Input<Order>::of(job.p, INPUTS - 2) + row * HARMONICS,
      Input<Order>::of(job.p, INPUTS - 1) + row * WEIGHTS, harmonics_grad};
  paths(edge);
  if constexpr (Order > 0)
    for (int m = 0; m < HARMONICS; m++) {
      Real sum = 0;
      for (int lane = 0; lane < LANES; lane++) sum += harmonics_grad[m][lane];
      edge.harmonics.grad[m] = sum;
    }
}

// The atoms are cut into blocks with equally many edges. In round r, one thread takes the edges
// between the blocks a and a xor r. So no two write to one atom, and every run sums in one order.
template <int Order> void run(Job job) {
  if (job.threads == 1 || job.rows < 2 * job.threads) {
    for (int64_t row = 0; row < job.rows; row++) convolve<Order>(job, row);
    return;
  }
  int64_t blocks = 2;
  while (blocks < 4 * job.threads) blocks *= 2;
  std::vector<int64_t> block(job.atoms), first(blocks * blocks, -1), next(job.rows);
  std::vector<char> has_edges(blocks);
  for (int64_t k = 0; k < 2 * job.rows; k++) block[job.index[k]]++;
  for (int64_t atom = 0, ends = 0; atom < job.atoms; atom++) {
    const int64_t own = block[atom];
    block[atom] = ends * blocks / (2 * job.rows);
    ends += own;
  }
  for (int64_t row = job.rows - 1; row >= 0; row--) {  // a list of rows for each round and block
    const int64_t a = block[job.index[2 * row]], b = block[job.index[2 * row + 1]];
    int64_t& head = first[(a ^ b) * blocks + (a < b ? a : b)];
    next[row] = head;
    head = row;
    has_edges[a ^ b] = true;
  }
#pragma omp parallel num_threads(job.threads)
  for (int64_t round = 0; round < blocks; round++)
    if (has_edges[round]) {
#pragma omp for schedule(dynamic)
      for (int64_t a = 0; a < blocks; a++)
        for (int64_t row = first[round * blocks + a]; row >= 0; row = next[row])
          convolve<Order>(job, row);
    }
}

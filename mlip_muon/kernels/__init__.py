"""C++ kernels for the CPU, which autograd can differentiate twice. They need torch alone."""

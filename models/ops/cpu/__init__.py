"""Runs any Paddle model on the oneDNN library that comes with Paddle, with no change to its code. From the top down:

calls        takes over the calls of a tuned model's layers, each as a whole if it can, or else their parts
tracing      runs a `forward` on symbols, where it can touch nothing else, and so gets a graph
functions    what Paddle's functions mean on symbols
symbols      the stand-ins for tensors and layers
graph        the nodes
regions      computes a graph, from tensors to tensors
bridge       makes that one step of Paddle's autograd
replay       second derivatives, in Paddle
program      joins a graph's operations into fewer steps, and runs them forward and backward
operations   each operation and its gradient, on arrays
kernels      convolution by the faster method, the head by level, pixel shuffles and resizing
resampling   the ways of resizing an axis
winograd     3x3 convolution with a quarter of the multiplications
onednn       the library's primitives, on NumPy arrays
library      its C API
profile      what ran fast, and why the rest did not
bfloat16     whether that type is fast and sound on this machine
"""

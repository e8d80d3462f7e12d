"""The fast form of a network for a CPU, on the oneDNN library that comes with Paddle. From the top down:

fused      which layers take it, how they join into fewer steps, and the bridge to Paddle's autograd
tape       the steps and their gradients
kernels    convolution by the faster method, the head by level, pixel shuffles and bilinear resizing
winograd   3x3 convolution with a quarter of the multiplications
onednn     the library's primitives, on NumPy arrays
bfloat16   whether that type is fast and sound on this machine
"""

"""PSENet: a text map and ever smaller kernels, from which words grow by progressive scale expansion."""

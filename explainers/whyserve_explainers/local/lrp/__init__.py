"""Layer-wise relevance propagation (LRP) for text CNNs, compiled with Numba.

Equations and algorithms are numbered as in "Simplifying the explanation of deep neural networks with
sufficient and necessary feature-sets: case of text classification".

The kernels use explicit loops for sums, maxima and slice copies. Numba takes up to two seconds to compile
each NumPy equivalent, which delays the first request after installation.
"""

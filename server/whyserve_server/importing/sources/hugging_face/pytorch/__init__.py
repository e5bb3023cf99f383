"""The code of the PyTorch subprocess, which never imports TensorFlow."""

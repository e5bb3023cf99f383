"""The model root, the loaded versions, and the back ends that run them."""

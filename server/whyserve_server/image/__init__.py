"""Image models: preprocessing, feature map geometry and heat maps."""

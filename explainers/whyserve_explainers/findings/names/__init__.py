"""Names in words for sets of images, from their similarity to terms in a vision-language model."""

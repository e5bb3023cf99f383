"""One interface to stored texts and images, so that use cases do not branch on the input type."""

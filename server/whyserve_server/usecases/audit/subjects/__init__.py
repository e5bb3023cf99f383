"""A model version on a data set, with one subclass for each modality."""

"""Records served predictions in the record store, outside the request path."""

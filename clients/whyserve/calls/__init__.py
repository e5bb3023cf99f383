"""The client methods, written once as coroutines. `AsyncClient` inherits them, and `Client` wraps them."""

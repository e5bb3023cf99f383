"""The request pipeline in front of the use cases. Only `grpc/` and `http/` depend on a transport."""

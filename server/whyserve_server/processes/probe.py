"""A container's health check. Run as a module, it exits with 0 if the server is ready."""

import os
import sys

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc


def is_ready(port: str) -> bool:
    with grpc.insecure_channel(f"127.0.0.1:{port}") as channel:
        try:
            reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=3)
        except grpc.RpcError:
            return False
    return bool(reply.status == reply.SERVING)


if __name__ == "__main__":
    sys.exit(not is_ready(os.environ["WHYSERVE_HEALTH_PORT"]))

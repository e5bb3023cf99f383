"""The HTTP transport: an aiohttp adapter over the request pipeline.

To add routes, write a function from `App` to a list of `Route`, and add it to `ROUTES` in
`api/transports.py`. The first route that matches the method and path handles the request.

    def build_item_routes(app: App) -> list[Route]:
        def get_item(body: bytes, call: HttpCall) -> bytes:
            return orjson.dumps(find_item(call.path_parameters["id"], call.deadline))

        return [Route("GET", "/items/(?P<id>[^/]+)", get_item, Endpoint(app, "GetItem", [Permission.JOBS]))]

With an endpoint, the handler runs in a worker thread after authorization and admission, and may block. A
`ServiceError` becomes `{"error": message}` with TF-Serving's HTTP status. Use `bodies.read_json` to parse a
body within the limits, and `json_messages.serialize_message` for protobuf messages. A path group named
`model` selects the call's queue and metric label.

Without an endpoint, the handler runs unauthenticated on the event loop. Use that for static content only.
"""

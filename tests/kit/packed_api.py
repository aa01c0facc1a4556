"""Takes the place of support/api.py in the kit, since a host has grpcio but not its compiler.

Generated stubs would refuse an older grpcio than the one that made them, so this one is made from the schema.
"""

from functools import partial
from types import SimpleNamespace
from typing import Any

from lockstep.v1 import inference_pb2

pb = inference_pb2


class Stub:
    """Has the calls that take one message."""

    def __init__(self, name: str, channel: Any) -> None:
        service = pb.DESCRIPTOR.services_by_name[name]
        for method in (each for each in service.methods if not each.client_streaming):
            bind = channel.unary_stream if method.server_streaming else channel.unary_unary
            call = bind(
                f"/{service.full_name}/{method.name}",
                request_serializer=getattr(pb, method.input_type.name).SerializeToString,
                response_deserializer=getattr(pb, method.output_type.name).FromString,
            )
            setattr(self, method.name, call)


rpc = SimpleNamespace(**{f"{name}Stub": partial(Stub, name) for name in pb.DESCRIPTOR.services_by_name})

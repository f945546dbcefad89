"""The Python half of backend.c, as its author wrote it for release 0.2. Nothing in this folder may change.

It lowered model.dlg from x[rows, 3] * [2, 3, 5].
"""

from delegate_sdk.hooks import Backend, Payload, Schema, hookimpl

SCHEMA = Schema("""
table Tally { columns: uint; start: float; }
root_type Tally;
file_identifier "TALY";
""")


class Tally:
    def __init__(self, library):
        self.library = library

    @hookimpl
    def delegate_backend(self):
        return Backend("tally", "1.0", package="delegate-tally", library=self.library)

    @hookimpl
    def delegate_partition(self, node):
        return node.op.name == "mul"

    @hookimpl
    def delegate_serialize(self, graph):
        factors = graph.constants[0].data
        data = SCHEMA.write({"columns": factors.size, "start": 100.0})
        return Payload(data, blobs={"factors": factors}, target="tally 1", keep_graph=False)
